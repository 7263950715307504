"""The API in a real notebook kernel."""

import sqlite3
import threading
from contextlib import closing, suppress

from jupyter_client.manager import KernelManager

from tests.support.commands import until
from tests.support.models import Plain, sentences
from tests.support.nvml import card

TEXTS = sentences(3)


def test_a_notebook_loads_once_is_interrupted_and_shows_tables(tiny, tmp_path, nvml):
    nvml.set(card(processes=[(4_000_000, 10)], name="<b>A6000"))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()

    def cell(code, status="ok"):
        shown = {}
        reply = client.execute_interactive(
            code, timeout=200, output_hook=lambda m: shown.update(m["content"].get("data", {}))
        )
        assert reply["content"]["status"] == status, reply["content"]
        return shown or reply["content"].get("ename")

    def has_answers():
        path = tmp_path / "long.csv.gpuplan/journal.sqlite"
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
            return db.execute("SELECT count(*) FROM answers").fetchone()[0]

    try:
        client.start_channels()
        client.wait_for_ready(120)
        machine = cell("import gpuplan, polars\ngpuplan.inspect()")["text/html"]
        assert all(words in machine for words in ("<table", "&lt;b&gt;A6000", "37.5 GiB", "4000000"))
        loading = f"llm = gpuplan.load({str(tiny('llama'))!r}, devices='cpu', dtype='float32', max_new_tokens=6)"
        assert "KV cache</th>" in cell(f"{loading}\nllm.plan")["text/html"]

        threading.Thread(target=lambda: until(has_answers) and manager.interrupt_kernel()).start()
        long_run = "llm.run('{text}', list(map(str, range(20_000))), output='long.csv', max_new_tokens=40)"
        assert cell(long_run, "error") == "KeyboardInterrupt"
        assert "not reached" in (tmp_path / "long.csv").read_text()

        frame = f"frame = llm.run('{{text}}', polars.DataFrame({{'text': {TEXTS}}}))\nframe['result'].to_list()"
        assert eval(cell(frame)["text/plain"]) == [Plain(tiny("llama")).chat(text, 6) for text in TEXTS]
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
