// Applies the reader's choice of light or dark before the page is first painted.
document.documentElement.dataset.theme = localStorage.getItem("heliostat-theme") ?? "";
