"""Times a report on a made-up mesh of 64 attention workers and 16 shards: in the router, and in Chromium.

Asking the workers is not included. It needs Chromium, which .ci/seeing installs.

make benchmark ARGS=page
"""

import time
from statistics import median

from pydantic_core import to_json

from afmesh.router import ui
from benchmarks.load import row
from support import large_mesh
from support.browser import chromium

ROUNDS = 30
# From the arrival of a report until the frame that shows it has been painted.
_STOPWATCH = """
    window.times = [];
    Response.prototype.json = async function () {
        const [text, start] = [await this.text(), performance.now()];
        requestAnimationFrame(() => setTimeout(() => times.push(performance.now() - start)));
        return JSON.parse(text);
    };
"""


def main():
    report, times = large_mesh.reporter(), []
    for _ in range(ROUNDS):
        start = time.process_time()
        body = to_json(report())
        times.append(1000 * (time.process_time() - start))
    row("router", f"{median(times):.0f} ms of CPU time", f"{len(body) / 1024:.0f} KiB")

    def answer(route):
        time.sleep(0.3)
        route.fulfill(body=body)

    html, headers = ui.mesh_page()
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 1400})
        page.add_init_script(_STOPWATCH)
        page.route("**/ui", lambda route: route.fulfill(body=html, headers=headers, content_type="text/html"))
        page.route("**/ui/state*", answer)
        page.goto("http://127.0.0.1/ui")
        (tools := page.context.new_cdp_session(page)).send("Performance.enable")
        while len(times := page.evaluate("times")) < ROUNDS:
            page.wait_for_timeout(500)
        spent = {own["name"]: own["value"] for own in tools.send("Performance.getMetrics")["metrics"]}["ThreadTime"]
        page.unroute_all(behavior="ignoreErrors")
    painted = f"painted in a median of {median(times):.0f} ms, and at most {max(times):.0f}"
    row("browser", f"{1000 * spent / len(times):.0f} ms of the main thread's CPU time", painted)


if __name__ == "__main__":
    main()
