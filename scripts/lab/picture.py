"""Draws docs/terminal.svg from what `watch` and `status` print on a terminal."""

import io
from pathlib import Path

from rich.console import Console
from rich.text import Text

from lab import demo
from lab.sandbox import scratch, wait_for

_TARGET = Path(__file__).parents[2] / "docs/terminal.svg"
# rich's own template loads a font from the web.
_TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" xml:space="preserve">
<style>
.{unique_id}-matrix {{ font-family: Menlo, "DejaVu Sans Mono", monospace; font-size: 20px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def main() -> None:
    console = Console(record=True, width=80, file=io.StringIO())
    with scratch() as box:
        demo.set_up(box)
        with box.terminal("watch") as watched:
            wait_for(lambda: "ready" in watched())
            demo.play(box)
            wait_for(lambda: "npm test" in watched())
            events = "".join(line for line in watched().splitlines(True) if "ready" not in line)
        with box.terminal("status", wait=True) as status:
            for verb, shown in (("watch", events), ("status", status())):
                console.print(Text(f"$ inboxd {verb}", "bold"))
                console.print(Text.from_ansi(shown.rstrip() + "\n" * (verb == "watch")))
    _TARGET.write_text(console.export_svg(title="", code_format=_TEMPLATE, unique_id="inboxd"))
    print(f"Wrote {_TARGET}")


if __name__ == "__main__":
    main()
