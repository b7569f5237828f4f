"""A tab of the browser, and what a reader sees in it."""

from gpuclaim.sweep import page

GOLD, BLUE, ORANGE = "rgb(255, 198, 26)", "rgb(31, 111, 178)", "rgb(200, 80, 15)"
TEXTS = "elements => elements.map(element => element.textContent)"
# Pairs of labels that overlap, and labels that reach beyond their plot.
MISPLACED_LABELS = """() => [...document.querySelectorAll('figure svg')].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const labels = [...svg.querySelectorAll('text')]
        .map(text => [text.textContent, text.getBoundingClientRect()]);
    const touch = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
        && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    const inside = a => a.left >= frame.left - 1 && a.right <= frame.right + 1
        && a.top >= frame.top - 1 && a.bottom <= frame.bottom + 1;
    return labels.filter(([, a]) => !inside(a) || labels.some(([, b]) => a !== b && touch(a, b)))
        .map(([text]) => text);
})"""
MARKS = """svg => [...svg.querySelectorAll('use')].flatMap(use => {
    const box = use.getBoundingClientRect(), style = getComputedStyle(use);
    const mark = {x: box.x + box.width / 2, y: box.y + box.height / 2, fill: style.fill};
    return box.width > 2 && box.height > 2 ? [mark] : [];  // A tick is a mere line.
})"""


class Tab:
    def __init__(self, window, folder):
        self.window, self.folder = window, folder
        self.requests, self.messages = [], []
        window.on("request", lambda request: self.requests.append(request.url))
        window.on("console", lambda message: self.messages.append(message.text))
        window.on("pageerror", lambda error: self.messages.append(str(error)))

    def open(self, path):
        """Opens the file, which must ask for nothing else and break none of its own rules."""
        self.requests.clear()
        self.window.goto(path.as_uri())
        assert [url for url in self.requests if not url.startswith("data:")] == [path.as_uri()]
        assert self.messages == []

    def show(self, content):
        page.write(str(self.folder / "page.html"), content)
        self.open(self.folder / "page.html")

    def resize(self, width):
        self.window.set_viewport_size({"width": width, "height": 800})

    def texts(self, selector):
        return self.window.locator(selector).evaluate_all(TEXTS)

    def table(self):
        cells = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
        return self.window.locator("tr").evaluate_all(cells)

    def plots(self):
        """Returns each visible plot by its caption."""
        figures = self.window.locator("figure").all()
        plots = {f.locator("figcaption").text_content(): f.locator("svg") for f in figures}
        return {name: svg for name, svg in plots.items() if svg.bounding_box()["height"] > 50}

    def labels(self, caption):
        return self.plots()[caption].locator("text").evaluate_all(TEXTS)

    def marks(self, caption):
        """Returns the middle and the colour of each point that is drawn, from left to right."""
        return sorted(self.plots()[caption].evaluate(MARKS), key=lambda mark: mark["x"])

    def misplaced_labels(self):
        return self.window.evaluate(MISPLACED_LABELS)

    def scrolls_sideways(self):
        return self.window.locator("html").evaluate("page => page.scrollWidth > page.clientWidth")
