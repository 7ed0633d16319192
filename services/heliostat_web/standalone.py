"""A page as one file that holds its own styles and scripts, and so needs no server or network."""

from markupsafe import Markup

from heliostat_web import assets
from heliostat_web.templating import TEMPLATES


def standalone_page(template: str, **context: object) -> str:
    style, *scripts = (
        assets.asset(name).content.decode() for name in ("site.css", assets.PLOTLY, "charts.js")
    )
    policy = (
        f"default-src 'none'; script-src {' '.join(map(assets.csp_source, scripts))}; "
        f"style-src {assets.csp_source(style)} {assets.PLOTLY_STYLE}"
    )
    return TEMPLATES.get_template(template).render(
        context, policy=policy, style=Markup(style), scripts=map(Markup, scripts)
    )
