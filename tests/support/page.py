"""Reads and works the page in a browser."""

from support import wait_until


def ids(page):
    return page.locator(".runs tbody td.id")


def lines(page, metric):
    """The lines that a chart has drawn, as the server's numbers."""
    return page.evaluate(
        """metric => {
            const card = [...document.querySelectorAll('.chart')].find(one => one.dataset.key === metric);
            return card?.querySelector('.trace') &&
                card.querySelector('run-plot').model.chart.lines.map(({ trace }) => [trace.x, trace.y]);
        }""",
        metric,
    )


def shows(page, metric, wanted):
    wait_until(lambda: lines(page, metric) == wanted, interval=0.1)


def y_ticks(page):
    return [float(text.replace(",", "")) for text in page.locator(".y-tick").all_text_contents()]


def log_rows(page):
    rows = page.locator("[data-line]").evaluate_all(
        "all => all.map(one => [one.dataset.line, one.textContent])"
    )
    return [(int(line), text) for line, text in rows]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def zoom(page, start, end):
    """Drags across the first chart, between two shares of its width."""
    chart = page.locator("run-plot").first
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    drag(page, *((box["x"] + share * box["width"], box["y"] + 99) for share in (start, end)))


def after_a_poll(page):
    """Draws the page again from new data, as its timer does every few seconds."""
    page.evaluate("dispatchEvent(new Event('popstate'))")
    page.locator("main:not([aria-busy])").wait_for()
