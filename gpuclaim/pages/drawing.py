"""Lets matplotlib draw without a word, and turns its figures into SVG that a page can hold.

Nothing imports matplotlib until a plot is asked for.
"""

import contextlib
import functools
import hashlib
import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import describe_exception

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GOLD, INK = "#1f6fb2", "#c8500f", "#ffc61a", "#1f2328"
FONT_SIZE = 9  # In points, as all sizes here are.

_STYLE: dict[Any, Any] = {
    # Text stays text, so the browser draws it, with its fonts for every script.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": FONT_SIZE,
    "svg.hashsalt": "gpuclaim",  # The same plot then gives the same bytes.
    "savefig.dpi": 220,
    "savefig.transparent": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#afb8c1",
    "axes.grid": True,
    "axes.labelcolor": "#57606a",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#eaeef2",
    "xtick.color": "#afb8c1",
    "xtick.labelcolor": INK,
    "ytick.color": "#afb8c1",
    "ytick.labelcolor": INK,
}


@functools.cache
def check_library() -> None:
    """Imports matplotlib, or raises RequestError."""
    remedy = "install gpuclaim's extra \"html\": pip install '.[html]' in its clone"
    # Plots need no back end, but the import fails on one that it does not know, such as Jupyter's.
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        with _no_warnings(), _no_error_output():
            import matplotlib.figure  # noqa: F401
    except ImportError as error:
        is_missing = (error.name or "").partition(".")[0] == "matplotlib"
        state = "is not installed" if is_missing else f"is broken ({describe_exception(error)})"
        raise RequestError(f"a page needs matplotlib, which {state}", remedy) from None
    except (OSError, ValueError) as error:
        cause = f"matplotlib cannot start ({describe_exception(error)})"
        raise RequestError(cause, "check your matplotlibrc and MPLCONFIGDIR") from None
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend


def svg(width: float, height: float, description: str, draw: "Callable[[Figure], None]") -> str:
    """Returns what `draw` puts on a figure of that size. The user's matplotlibrc has no say."""
    check_library()
    import matplotlib
    from matplotlib.figure import Figure

    defaults = matplotlib.rcParamsDefault
    settings: dict[Any, Any] = {key: defaults[key] for key in defaults if key != "backend"}
    drawn = io.BytesIO()
    with _no_warnings(), matplotlib.rc_context(settings | _STYLE):
        figure = Figure(figsize=(width / 72, height / 72))
        draw(figure)
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return _inline(drawn.getvalue(), description)


def _inline(document: bytes, description: str) -> str:
    """Turns an SVG file into an element that takes the page's font and shares no id."""
    root = ElementTree.fromstring(document)
    prefix = f"p{hashlib.sha256(document + description.encode()).hexdigest()[:8]}-"
    for element in root.iter():
        # HTML needs no namespaces, and a style sheet would apply to the whole page.
        element.tag = _local(element.tag)
        element[:] = [child for child in element if _local(child.tag) not in ("metadata", "style")]
        element.attrib = {
            _local(name): _prefixed(_local(name), value, prefix)
            for name, value in element.items()
            if (element.tag, name) != ("g", "id")
        }
        element.tail = None
        if element.tag == "text":
            style = re.sub(r"font[\w-]*:[^;]*;? ?", "", element.get("style", ""))
            element.set("style", f"font-size: {FONT_SIZE}px; {style}")
        else:
            element.text = None
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
    return ElementTree.tostring(root, encoding="unicode")


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _prefixed(attribute: str, value: str, prefix: str) -> str:
    if attribute == "id":
        return prefix + value
    return re.sub(r"^(url\()?#", rf"\g<0>{prefix}", value)


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    """matplotlib warns of its cache, of its settings, and of glyphs that only the browser needs."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _no_error_output() -> Iterator[None]:
    """The first import runs fc-list, which complains if it cannot write its own cache."""
    with open(os.devnull, "wb") as nowhere:
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
