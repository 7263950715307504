"""Scenarios for the stand-in NVML library."""

GIB = 2**30
RESERVED = GIB // 2


def card(total_gib=48, processes=(), hidden_gib=0, **keys):
    """`processes` are (pid, GiB) pairs. Other keys are the library's; None takes one away."""
    total = int(total_gib * GIB)
    used = {pid: 2**64 - 1 if gib is None else int(gib * GIB) for pid, gib in processes}
    free = total - RESERVED - int(hidden_gib * GIB) - sum(n for n in used.values() if n < 2**63)
    return {
        "handle": 1,
        "name": "NVIDIA RTX A6000",
        "memory": f"{total} {free}",
        "reserved": RESERVED,
        "capability": "8 6",
        "load": 90 if used else 0,
        "celsius": 41,
        "milliwatts": 71500,
        "limit_milliwatts": 300000,
        "mode": 0,
        "compute": " ".join(f"{pid}:{n}" for pid, n in used.items()),
    } | keys


def uuid(index):
    return f"GPU-{index:x}{index:x}aaaaaa-0000-1111-2222-333333333333"


class Scenario:
    def __init__(self, path):
        self.path = path

    def set(self, *cards, init=0, driver="580.65", driver_cuda=None):
        lines = {"init": init, "driver": driver, "driver_cuda": driver_cuda, "count": len(cards)}
        for index, keys in enumerate(cards):
            keys = {"uuid": uuid(index)} | keys
            for n, piece in enumerate(keys.pop("slices", ())):
                own = {"uuid": f"MIG-{index}{n}bbbbbb", "gpu_instance": n + 1, "compute_instance": 0} | piece
                lines |= {f"{100 * (index + 1) + n}.{key}": value for key, value in own.items()}
                keys |= {"mig": "1 1", "most_slices": 7}
            lines |= {f"{index}.{key}": value for key, value in keys.items()}
        draft = self.path.with_suffix(".new")
        text = "".join(f"{key}={value}\n" for key, value in lines.items() if value is not None)
        draft.write_bytes(text.encode(errors="surrogateescape"))
        draft.replace(self.path)
