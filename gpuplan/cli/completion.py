"""Print a shell's completion script."""

from argparse import ArgumentParser, Namespace

EXAMPLES = """eval "$(gpuplan completion bash)"   # in ~/.bashrc
gpuplan completion zsh > "${fpath[1]}/_gpuplan"
gpuplan completion fish > ~/.config/fish/completions/gpuplan.fish"""
_PATHS = ("job", "model", "data", "output", "report", "hardware", "run", "save_profile", "cache_dir")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "tcsh"])


def main(arguments: Namespace) -> int:
    import shtab

    from gpuplan.cli import build_parser

    parser, subparsers = build_parser()
    for subparser in subparsers.values():
        for action in subparser._actions:
            if action.dest in _PATHS:
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(parser, arguments.shell))
    return 0
