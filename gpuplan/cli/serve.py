"""Answer HTTP requests, in OpenAI's protocol and the BLOOM server's."""

import os
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuplan.cli.arguments import flags, job_flags
from gpuplan.errors import INTERRUPTED, BadInput, require_all

if TYPE_CHECKING:
    from gpuplan.job.spec.job import Job
    from gpuplan.launcher.ipc.commands import ServerLimits

BLOOM_SETTINGS = ("MODEL_NAME", "DTYPE", "MAX_INPUT_LENGTH", "MAX_BATCH_SIZE", "ALLOWED_MAX_NEW_TOKENS")
_PACKAGES = ("fastapi", "uvicorn", "prometheus-client")
_DTYPES = {
    "fp32": {"dtype": "float32"},
    "fp16": {"dtype": "float16"},
    "bf16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
}
EXAMPLES = """gpuplan serve Qwen/Qwen3-8B --port 8000
gpuplan serve sentence-transformers/all-MiniLM-L6-v2"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB_OR_MODEL", nargs="?", help="a job file, a Hub id or a folder ($MODEL_NAME)")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs an API key or --no-auth")
    parser.add_argument("--port", type=int, default=5000, help="default: 5000; 0 takes any that is free")
    parser.add_argument("--api-key", metavar="KEY", help="better set GPUPLAN_API_KEY: other users can read flags")
    parser.add_argument("--no-auth", action="store_true", help="with no key, answer other users and other machines too")
    parser.add_argument(
        "--allow-origin", metavar="URL", action="append", default=[], help="a web page that may call it"
    )
    parser.add_argument("--allow-host", metavar="NAME", action="append", default=[], help="a proxy's name for it")
    parser.add_argument("--login-node", metavar="HOST", help="for the tunnel; default: where the job was submitted")
    parser.add_argument("--input-tokens", metavar="N", type=flags.positive, help="the longest prompt that is taken")
    parser.add_argument("--max-queue", metavar="N", type=flags.positive, default=1024, help="prompts that may wait")
    parser.add_argument(
        "--images", action=BooleanOptionalAction, help="take images in chats (default: if that keeps the native engine)"
    )
    parser.add_argument("--idle", metavar="TIME", help="unload after so long with no request, such as 30m")
    job_flags.add_job_keys(parser, prompts=False)
    flags.add_pool_flags(parser)
    flags.add_layout(parser)


def main(arguments: Namespace) -> int:
    from gpuplan.cli.attach import extra_rank
    from gpuplan.launcher.batch_job import NEEDS_KEY
    from gpuplan.launcher.server.transport.network import listen

    if extra_rank():
        return 0
    require_all("`gpuplan serve`", [(name.replace("-", "_"), name) for name in _PACKAGES])
    server_limits = limits_of(arguments)
    if os.environ.get(NEEDS_KEY) and not server_limits.api_key:
        raise BadInput(
            "this job was submitted with GPUPLAN_API_KEY set, but it has not come through. Export it with --setup."
        )
    with listen(arguments.host, arguments.port, bool(server_limits.api_key) or arguments.no_auth) as listener:
        return _serve(arguments, server_limits, listener)


def _serve(arguments: Namespace, server_limits: "ServerLimits", listener: socket.socket) -> int:
    from gpuplan.api.options import Options
    from gpuplan.cli.attach import follow_to_the_end
    from gpuplan.launcher.client import SupervisorClient
    from gpuplan.launcher.ipc.commands import ServeConfig
    from gpuplan.launcher.ipc.events import Detached
    from gpuplan.launcher.server.transport.network import authority, is_loopback, tunnel_command
    from gpuplan.planner.hardware.host import user_cache

    options = Options.of(flags.options_in(arguments))
    url = f"http://{authority(listener)}"
    folder = user_cache() / "gpuplan" / "servers" / f"{socket.gethostname()}-{authority(listener)}"
    tunnel = tunnel_command(listener, arguments.login_node) if is_loopback(listener.getsockname()[0]) else None
    config = ServeConfig(
        job=job_of(arguments),
        constraints=options.constraints,
        folder=folder,
        url=url,
        listener=listener.fileno(),
        tunnel=tunnel,
        server_limits=server_limits,
        pool_config=options.pool_config,
        hooks=options.hooks(),
        detach=arguments.detach,
    )
    client = SupervisorClient(config)
    listener.close()  # or the port would take connections after the supervisor has gone
    print(url, flush=True)
    if isinstance(follow_to_the_end(client, config, arguments.no_tui), Detached):
        return 0
    print("The server has stopped.", file=sys.stderr)
    return INTERRUPTED


def job_of(arguments: Namespace) -> "Job":
    from gpuplan.job.spec.job import read_model_job

    if not (source := arguments.job or os.environ.get("MODEL_NAME")):
        raise BadInput("name a model or a job file to serve, or set MODEL_NAME.")
    dtype = os.environ.get("DTYPE")
    if dtype and dtype not in _DTYPES:
        raise BadInput(f"DTYPE is `{dtype}`. Set it to one of {', '.join(_DTYPES)}, or unset it.")
    return read_model_job(source, (_DTYPES[dtype] if dtype else {}) | job_flags.keys_in(arguments))


def limits_of(arguments: Namespace) -> "ServerLimits":
    from gpuplan.launcher.ipc.commands import ServerLimits

    key = arguments.api_key or api_key_in_environment()
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise BadInput("the API key must be printable ASCII, with no space at its ends, to go in a header.")
    return ServerLimits(
        key,
        arguments.input_tokens or _count("MAX_INPUT_LENGTH"),
        arguments.max_queue,
        _count("MAX_BATCH_SIZE") or ServerLimits.bloom_texts,
        _count("ALLOWED_MAX_NEW_TOKENS") or ServerLimits.bloom_new_tokens,
        allowed_origins=tuple(origin.rstrip("/") for origin in arguments.allow_origin),
        allowed_hosts=(*arguments.allow_host, arguments.host),
        images=arguments.images,
        no_auth=arguments.no_auth,
    )


def api_key_in_environment() -> str | None:
    """GPUPLAN_API_KEY, or else what the file GPUPLAN_API_KEY_PATH holds."""
    key, path = os.environ.get("GPUPLAN_API_KEY"), os.environ.get("GPUPLAN_API_KEY_PATH")
    if key or not path:
        return key or None
    try:
        key = Path(path).read_text(errors="replace").strip()
    except OSError as error:
        raise BadInput(f"cannot read GPUPLAN_API_KEY_PATH, {path}: {error.strerror}.") from None
    if not key:
        raise BadInput(f"GPUPLAN_API_KEY_PATH, {path}, is empty. Put the key in it.")
    return key


def _count(name: str) -> int | None:
    try:
        return flags.positive(os.environ[name]) if os.environ.get(name) else None
    except ArgumentTypeError as error:
        raise BadInput(f"{name}: {error}.") from None
