import threading
import time
from dataclasses import replace

from textual.events import Key

from gpuplan.errors import BadInput
from gpuplan.launcher.monitor.gpu_monitor import MachineView
from gpuplan.launcher.monitor.plan_preview import PRECISIONS
from gpuplan.launcher.sharing.overview import Sharing, ShownAsk, ShownWaiter
from gpuplan.planner.hardware.types import Host, Process
from gpuplan.tui.app import Dashboard
from gpuplan.tui.screens.runs import RunsScreen
from gpuplan.tui.widgets.processes import ProcessTable
from gpuplan.units import GIB
from tests.support import scenes
from tests.tui.driving import LARGE, driven, machine_app, viewing


def with_processes(*held):
    """`held` are pairs of a card's position and a process."""
    machine = scenes.machine()
    devices = list(machine.view.hardware.devices)
    for at, process in held:
        devices[at] = scenes.holding(devices[at], process)
    machine.view = machine.view.after(replace(machine.view.hardware, devices=tuple(devices)))
    return machine


@driven
async def test_o_orders_the_processes_by_each_column_and_r_reverses():
    zoe, bob = (
        Process(7, "zoe", "vim", GIB, 10.0, gpu_percent=99),
        Process(5, "bob", "awk", 2 * GIB, 1e6, cpu_seconds=0),
    )
    machine = with_processes((0, zoe), (4, bob))
    later = with_processes((0, zoe), (4, replace(bob, age_seconds=1e6 + 2, cpu_seconds=7.0)))
    machine.view = machine.view.after(later.view.hardware)
    alice = 1068220
    by_load = [("GPU%▼", [7, alice, 5]), ("CPU%▼", [5, 7, alice])]
    orders = [("AGE▼", [5, alice, 7]), ("COMMAND▲", [5, alice, 7]), ("GPU▲", [7, alice, 5]), ("PID▲", [5, 7, alice])]
    async with viewing(machine_app(machine)) as viewer:
        for header, pids in [*orders, ("USER▲", [alice, 5, 7]), *by_load, ("MEMORY▼", [alice, 5, 7])]:
            await viewer.press("o")
            assert header in viewer.text
            assert [entry.process.pid for entry in viewer.app.screen.query_one(ProcessTable).entries] == pids
        await viewer.press("r")
        assert viewer.line("vim").split()[:6] == [">", "3", "7", "zoe", "99", "-"]
        assert viewer.line("awk").split()[3:5] == ["-", "350"]


@driven
async def test_slash_filters_the_processes_and_escape_shows_them_all_again():
    machine = with_processes((0, Process(7, "zoe", "python Serve.py", GIB)), (1, Process(5, "bob", "quartz", GIB)))
    async with viewing(machine_app(machine)) as viewer:
        await viewer.press("slash", *"python", "space", *"serve", "enter")
        assert [words in viewer.text for words in ("1 of 3 match", "Serve.py", "train.py")] == [True, True, False]
        await viewer.press("slash", "q")  # a letter, and not the key that quits
        assert "quartz" in viewer.text
        await viewer.press("escape")
        assert [words in viewer.text for words in ("match", "Serve.py", "train.py")] == [False, True, True]


@driven
async def test_left_and_right_choose_a_card_and_page_through_more_than_fit():
    async with viewing(machine_app(scenes.machine(40))) as viewer:
        await viewer.press("right")
        assert "History of GPU 1 " in viewer.text
        assert "Cards 1-32 of 40" in viewer.text
        await viewer.press("left", "left")
        assert "History of GPU 39 " in viewer.text
        assert "Cards 33-40 of 40" in viewer.text


@driven
async def test_a_process_name_is_only_text_and_opens_whole():
    command = "[red]a[/] \x1b[2J " + "--flag " * 30 + "--last"
    async with viewing(machine_app(with_processes((0, Process(9, "[b]\x1bve", command, 40 * GIB))))) as viewer:
        assert "[b]?ve▒" in viewer.line("GPU 3  ")
        assert "[red]a[/] ?[2J" in viewer.text
        await viewer.press("enter")
        assert "--last" in viewer.text
        assert "\x1b" not in viewer.text


@driven
async def test_it_waits_for_a_slow_driver_and_shows_a_faulty_one():
    machine = scenes.StillMachine(MachineView(scenes.HOST))
    async with viewing(machine_app(machine)) as viewer:
        await viewer.press("right", "o", "enter")
        assert "Asking the driver" in viewer.text
        machine.view = machine.view.after(replace(scenes.hardware(), fault="The NVIDIA driver does not answer."))
        await viewer.sees("driver does not answer")
        await viewer.pilot.press("q")
        await viewer.until(lambda: viewer.app.return_code == 0)


@driven
async def test_a_listed_run_opens_and_is_let_go_again():
    runs = [scenes.running(), replace(scenes.finished(), id="b07d1a55")]
    machine, feeds = scenes.machine(runs=runs), []

    def attach(run):
        feeds.append(scenes.StillFeed(run, owned=False))
        return feeds[-1]

    async with viewing(Dashboard(RunsScreen(runs, machine), machine, attach=attach)) as viewer:
        await viewer.press("enter")
        assert "RUNNING" in viewer.text
        await viewer.press("d", "down", "enter")
        assert "DONE" in viewer.text
        await viewer.press("escape", "m")
        assert "Processes" in viewer.text
        assert [(feed.closed, feed.asked) for feed in feeds] == [(True, [])] * 2


@driven
async def test_the_fit_follows_precision_length_cards_and_free_memory():
    machine = scenes.machine()
    async with viewing(machine_app(machine, lambda _: scenes.llama()), LARGE) as viewer:
        await viewer.press("f", *"qf", "enter")
        await viewer.sees("FITS")
        assert "float16" in viewer.line("Plan  ")
        await viewer.press("tab", "left")
        await viewer.sees("nf4 with float16")
        await viewer.press("right", "space", "right", "tab", *"9000")
        await viewer.sees("9,000 tokens in")
        assert "The context holds 8,192 tokens" in viewer.text
        await viewer.press("tab", "x")
        await viewer.sees("Tokens out must be a whole number")
        await viewer.press("backspace", "8", "tab", "9")
        await viewer.sees("`9` names no GPU")
        await viewer.press("backspace", *"3,4")
        await viewer.sees("WITH OFFLOAD")
        machine.view = machine.view.after(replace(machine.view.hardware, host=Host(GIB, GIB)))
        await viewer.press("enter")
        await viewer.sees("DOES NOT FIT")
        assert "alice" in viewer.line("1068220")
        await viewer.press(*",5")
        roomy = tuple(replace(d, total_bytes=200 * GIB, free_bytes=199 * GIB) for d in machine.view.hardware.devices)
        machine.view = machine.view.after(replace(machine.view.hardware, devices=roomy))
        await viewer.sees("FITS")
        await viewer.press("escape", "f")
        assert set(viewer.underlined) & set(PRECISIONS) == {"float16"}


@driven
async def test_keys_work_while_a_model_is_read_and_a_wrong_name_is_explained():
    may_answer = threading.Event()

    def read_shape(name):
        may_answer.wait()
        raise BadInput(f"no model is called {name}.")

    async with viewing(machine_app(scenes.machine(), read_shape)) as viewer:
        await viewer.press("f", "x", "enter", "tab", "right")
        assert "Reading x" in viewer.text
        assert set(viewer.underlined) & set(PRECISIONS) == {"bfloat16"}
        may_answer.set()
        await viewer.sees("no model is called x.")


@driven
async def test_markup_in_a_fault_a_title_and_a_typed_model_is_only_text():
    markup = "[/x][b]y"
    machine = scenes.machine()
    devices = tuple(replace(device, node=markup) for device in machine.view.hardware.devices)
    machine.view = machine.view.after(replace(machine.view.hardware, devices=devices, fault=f"fault {markup}"))

    def read_shape(name):
        raise BadInput(f"no model is called {name}.")

    async with viewing(machine_app(machine, read_shape)) as viewer:
        assert f"fault {markup}" in viewer.text
        await viewer.press("enter")
        assert f"pid 1068220 on GPU 4 on {markup}" in viewer.text
        await viewer.press("escape", "f", *markup, "enter")
        await viewer.sees(f"no model is called {markup}.")


@driven
async def test_an_enter_that_arrives_with_the_text_before_it_is_not_lost():
    async with viewing(machine_app(scenes.machine(), lambda _: scenes.llama()), LARGE) as viewer:
        await viewer.press("f")
        for key, character in (*zip("llama", "llama", strict=True), ("enter", "\r")):  # as one read of the terminal
            viewer.app.post_message(Key(key, character))
        await viewer.sees("FITS")
        assert viewer.app.screen.preview.result.query.model == "llama"


@driven
async def test_it_shows_what_could_be_had_by_asking_the_asks_and_the_queue():
    machine = scenes.machine()
    async with viewing(machine_app(machine)) as viewer:
        assert "Sharing" not in viewer.text
        uuid, now = machine.view.hardware.devices[1].uuid, time.time()
        ask, waiter = ShownAsk("bob", 7, now, uuid, 8 * GIB, GIB), ShownWaiter("[b]eve", 9, now, (40 * GIB,) * 2)
        machine.view = replace(machine.view, sharing=Sharing({uuid: 31 * GIB}, (ask,), (waiter,)))
        await viewer.sees("Sharing")
        assert "GPU 4 31.0 GiB" in viewer.line("By asking")
        assert "8.0 GiB on GPU 4 for bob (pid 7)" in viewer.line("Asked")
        assert "[b]eve (pid 9)" in viewer.line("Queue 1")
