// Draws each figure that has a `data-chart`, which is a `Chart` of charts.py, with plotly.js.
"use strict";

const drawCharts = (() => {
  const plotlyUrl = document.currentScript.dataset.plotly;
  const canDrag = matchMedia("(pointer: fine)").matches;
  let loading;

  // The library is large, so only a page with a chart loads it, and its text does not wait.
  function loadPlotly() {
    return (loading ??= new Promise((resolve, reject) => {
      if (window.Plotly) return resolve();
      const script = Object.assign(document.createElement("script"), { src: plotlyUrl });
      script.onload = resolve;
      script.onerror = () => reject((loading = undefined));
      document.head.append(script);
    }));
  }

  // plotly.js reads a few tags in its labels, links among them.
  const asText = (text) => text.replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);
  const brief = (text) => asText(text.length > 48 ? `${text.slice(0, 47)}…` : text);

  // It also knows no time zones, so it gets the reader's wall-clock time.
  const placeIn = (chart) => (x) => {
    if (chart.x_unit) return x;
    const date = new Date(x * 1000);
    const offsetMs = chart.is_by_utc_day ? 0 : date.getTimezoneOffset() * 60000;
    return new Date(date - offsetMs).toISOString().slice(0, -1);
  };

  function colourOf(figure, name) {
    const probe = figure.querySelector(".probe");
    probe.className = `probe colour-${name}`;
    return getComputedStyle(probe).color;
  }

  const faded = (colour, alpha) => colour.replace("rgb(", "rgba(").replace(")", `, ${alpha})`);

  function traces(chart, colour) {
    const place = placeIn(chart);
    const format = chart.is_count ? ",.3~r" : ",.2f";
    const below = chart.x.map(() => 0);
    const found = chart.series.flatMap((series) => {
      const [color, x] = [colour(series.colour), series.x ?? chart.x];
      const trace = { name: brief(series.name), x: x.map(place), y: series.y, customdata: series.y };
      trace.hovertemplate = `%{customdata:${chart.is_count ? ",.1~f" : format}}`;
      if (chart.kind === "bars") {
        // As periods, the bars have their tooltips across all of their width.
        const period = { xperiod: chart.step_s * 1000, xperiod0: trace.x[0] };
        return { ...trace, ...period, type: "bar", marker: { color }, width: chart.step_s * 860 };
      }
      if (chart.kind === "dots") {
        const [symbol, size] = series.is_dashed ? ["circle-open", 15] : ["circle", 10];
        const marker = { color, symbol, size, line: { width: series.is_dashed ? 2.5 : 0 } };
        const hovertemplate = `${trace.name}: %{y:,.2f}, %{x:,.1f} s<extra></extra>`;
        return { ...trace, mode: "markers", marker, hovertemplate };
      }
      const line = { color, shape: "hv", width: 1.6, dash: series.is_dashed ? "dot" : "solid" };
      if (chart.kind === "lines") return { ...trace, mode: "lines", line };
      // Stacked here, since plotly.js would draw a gap in a stack as zero.
      const base = [...below];
      const y = series.y.map((value, at) => (below[at] += value ?? 0));
      const isGap = (at) => series.y[at] === null || series.y[at - 1] === null;
      const outline = (values) => ({
        x: trace.x.flatMap((each, at) => [each, each]),
        y: values.flatMap((each, at) => [at && !isGap(at) ? values[at - 1] : 0, each]),
      });
      const [top, bottom] = [outline(y), outline(base)];
      const area = { x: [...top.x, ...bottom.x.reverse()], y: [...top.y, ...bottom.y.reverse()] };
      const fill = { fill: "toself", fillcolor: faded(color, 0.78), mode: "none" };
      const tops = y.map((each, at) => (series.y[at] === null ? null : each));
      return [
        { ...area, ...fill, hoverinfo: "skip" },
        { ...trace, y: tops, mode: "markers", marker: { color, size: 0.01, symbol: "square" } },
      ];
    });
    if (chart.markers.length) {
      const isUp = chart.markers.map((each) => each.is_up);
      found.push({
        x: chart.markers.map((each) => place(each.x)),
        y: isUp.map((each) => (each ? 0.72 : 0.28)),
        yaxis: "y2",
        mode: "markers",
        marker: {
          size: 9,
          symbol: isUp.map((each) => (each ? "triangle-up" : "triangle-down")),
          color: isUp.map((each) => colour(each ? "good" : "dim")),
        },
        text: chart.markers.map((each) => brief(each.text)),
        customdata: chart.markers.map((each) => each.url),
        hovertemplate: "%{text}<extra></extra>",
      });
    }
    return found;
  }

  function dateAxis(chart, figure) {
    if (chart.is_by_utc_day) {
      // A tick at noon is under the middle of its day's bar.
      const tick0 = placeIn(chart)(chart.x[0] + 43200);
      const dtick = Math.ceil(chart.x.length / (figure.clientWidth / 90)) * chart.step_s * 1000;
      return { tick0, dtick, tickformat: "%b %-d", hoverformat: "From %b %-d (UTC)" };
    }
    const tickformatstops = [
      { dtickrange: [null, 59999], value: "%H:%M:%S" },
      { dtickrange: [60000, 3 * 3600000], value: "%H:%M" },
      { dtickrange: [3 * 3600000 + 1, 86399999], value: "%a %H:%M" },
      { dtickrange: [86400000, null], value: "%b %-d" },
    ];
    return { tickformatstops, ticklabelstandoff: 4, hoverformat: "%b %-d, %H:%M:%S" };
  }

  function layout(chart, colour, figure) {
    const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true, automargin: true };
    const title = (text) => ({ text: asText(text), standoff: 6, font: { size: 11 } });
    const totals = chart.x.map((_, at) => chart.series.reduce((n, s) => n + (s.y[at] ?? 0), 0));
    const isSmall = chart.y_max === null && Math.max(0, ...totals) < 4 && chart.kind !== "dots";
    const isEmpty = chart.series.every((series) => series.y.every((each) => !each));
    const isStacked = ["areas", "bars"].includes(chart.kind);
    const top = chart.y_max ?? (isEmpty ? 1 : isStacked ? Math.max(...totals) : null);
    return {
      font: { family: getComputedStyle(figure).fontFamily, size: 11, color: colour("dim") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 54, r: 10, t: 6, b: chart.x_unit ? 40 : 22 },
      showlegend: false,
      barmode: "stack",
      dragmode: chart.can_zoom && canDrag ? "zoom" : false,
      hovermode: chart.kind === "dots" ? "closest" : "x unified",
      hoversubplots: "single",
      hoverlabel: {
        bgcolor: colour("surface"),
        bordercolor: colour("line"),
        font: { color: colour("text"), size: 12 },
        namelength: -1,
      },
      xaxis: {
        ...axis,
        type: chart.x_unit ? "linear" : "date",
        title: title(chart.x_unit),
        showgrid: chart.kind === "dots",
        showline: true,
        linecolor: colour("line"),
        fixedrange: !chart.can_zoom,
        rangemode: "tozero",
        range: chart.x_range?.map(placeIn(chart)),
        tickangle: 0,
        ...(chart.x_unit ? { hoverformat: ",.1f" } : dateAxis(chart, figure)),
        spikecolor: colour("dim"),
        spikethickness: -1,
      },
      yaxis: {
        ...axis,
        title: title(chart.unit),
        rangemode: "tozero",
        range: top === null ? undefined : [0, top * 1.1],
        nticks: 5,
        ticklabelstandoff: 6,
        dtick: chart.is_count && isSmall ? 1 : undefined,
        tickformat: ",~r",
        domain: [0, chart.markers.length ? 0.82 : 1],
      },
      yaxis2: { domain: [0.84, 1], range: [0, 1], visible: false, fixedrange: true },
    };
  }

  function followClicksAndDrags(plot) {
    plot.on("plotly_click", ({ points }) => {
      const marker = points.find((point) => point.data.yaxis === "y2");
      if (marker) location.assign(marker.customdata);
    });
    plot.on("plotly_relayout", (change) => {
      const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (!ends[0]) return;
      const url = new URL(location);
      ["since", "until"].forEach((key, at) => {
        const [day, time = "00:00"] = ends[at].split(" ");
        const zone = JSON.parse(plot.parentElement.dataset.chart).is_by_utc_day ? "Z" : "";
        const moment = new Date(`${day}T${time.padEnd(5, ":00")}${zone}`);
        url.searchParams.set(key, moment.toISOString().replace(/\.\d+/, ""));
      });
      location.assign(url);
    });
  }

  async function draw(figure) {
    const plot = figure.querySelector(".plot");
    const colour = (name) => colourOf(figure, name);
    const look = figure.dataset.chart + colour("text");
    // A chart that is being read stays still.
    if (plot.drawn === look || (plot.drawn && canDrag && plot.matches(":hover"))) return;
    const chart = JSON.parse(figure.dataset.chart);
    const options = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
    if (!plot.drawn) plot.replaceChildren();
    await Plotly.react(plot, traces(chart, colour), layout(chart, colour, figure), {
      ...options,
      showAxisDragHandles: false,
      typesetMath: false,
    });
    if (!plot.drawn) followClicksAndDrags(plot);
    plot.drawn = look;
  }

  async function drawAll() {
    const figures = document.querySelectorAll("[data-chart]");
    if (figures.length) {
      try {
        await loadPlotly();
      } catch {
        return; // The next refresh tries again.
      }
    }
    await Promise.all([...figures].filter((each) => each.isConnected).map(draw));
    document.documentElement.dataset.ready = "true";
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  drawAll();
  return drawAll;
})();
