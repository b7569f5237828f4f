"""Made-up sweeps for the tests of the results page."""

import itertools
import math
import random

from gpuclaim.sweep.page import Content, Point

MARKUP = [
    "<script>window.ran = 1</script>",
    "</svg><img src=x.png onerror='window.ran = 1'>",
    '"><iframe src=x.html>',
    "</title></style></pre><b>",
    "{{ 7 * 7 }} &amp; ]]><!--",
    r"$x$ $\frac{$",
    "url(#a) font: 1px;",
]
SCRIPTS = ["学习率", "نرخ\u200cیادگیری", "👩\u200d🔬 🚀", "größe"]  # noqa: RUF001


def content(points, **changes):
    names = list(dict.fromkeys(name for point in points for name in point.parameters))
    rows = [
        [f"trial-{number}", *(point.parameters.get(n, "-") for n in names), f"{point.value:.6g}"]
        for number, point in enumerate(points)
    ]
    facts = [("Command", "python train.py --lr {lr}"), ("Working folder", "/home/alice/work")]
    headers = ["Trial", *names, "loss"]
    made = Content(
        "runs", f"{len(rows)} trials", facts, [], headers, rows, "loss", points, True, []
    )
    return made._replace(**changes)


def against(values, results=None, spread=None, **changes):
    """A sweep with the one parameter x. By default, the results are 1, 2, 3 and so on."""
    pairs = zip(values, results or itertools.count(1.0), strict=False)
    return content([Point({"x": x}, result, spread, True) for x, result in pairs], **changes)


def typical():
    points = []
    grid = (["1e-4", "1e-3", "1e-2"], ["adam", "sgd"], ["16", "32", "64", "128"])
    for number, (lr, optimizer, batch) in enumerate(itertools.product(*grid)):
        loss = (
            0.3 + abs(math.log10(float(lr)) + 3) / 5 + (optimizer == "sgd") / 9 + int(batch) / 900
        )
        parameters = {"lr": lr, "optimizer": optimizer, "batch": batch, "epochs": "10"}
        points.append(Point(parameters, loss, None, number != 23))
    points.sort(key=lambda point: (not point.succeeded, point.value))
    failures = [("trial-23", "exit status 1", ["Traceback:", "  RuntimeError: out of memory"])]
    return content(points, failures=failures, notes=["The trials ran 2 different commits."])


def everywhere(texts):
    """A sweep that has the texts in every place where a user's text can be."""
    joined = " ".join(texts)
    points = [Point({joined: text}, 1.0 + index, None, True) for index, text in enumerate(texts)]
    rows, facts = [[text] for text in texts], [(text, text) for text in texts]
    failures = [(text, text, [text]) for text in texts]
    return Content(joined, joined, facts, texts, [joined], rows, joined, points, True, failures)


def sampled(trials, parameters):
    draw = random.Random(0)
    points = [
        Point(
            {f"p{index}": f"{10 ** draw.uniform(-5, -1):.3g}" for index in range(parameters)},
            draw.gauss(1, 0.1),
            None,
            True,
        )
        for _ in range(trials)
    ]
    return content(sorted(points, key=lambda point: point.value))
