"""The site's and the user's config files, which give defaults for flags."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from gpuplan.errors import BadInput
from gpuplan.yamlfile import read_settings

SITE_FILE = Path("/etc/gpuplan.yaml")
NOTIFY_URL = "notify_url"


class Setting(NamedTuple):
    key: str
    value: Any
    path: Path
    line: int

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line}"


def user_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "gpuplan" / "config.yaml"


def read_config() -> list[Setting]:
    """The site's settings and then the user's, or else those of the file that GPUPLAN_CONFIG names."""
    named = os.environ.get("GPUPLAN_CONFIG")
    paths = [Path(named).expanduser()] if named else filter(os.path.exists, (SITE_FILE, user_file()))
    settings = [
        Setting(key, value, path, line) for path in paths for line, key, value in read_settings(path, "config file")
    ]
    for setting in settings:
        if setting.key == NOTIFY_URL and setting.path == SITE_FILE:
            raise BadInput(f"{setting.location}: `{NOTIFY_URL}` holds a token, so it belongs in {user_file()}.")
        if setting.key == NOTIFY_URL and not isinstance(setting.value, str | None):
            raise BadInput(f"{setting.location}: `{NOTIFY_URL}` must be one line of text.")
    return settings


def notify_url() -> str | None:
    """Where `--notify` sends its message."""
    configured = (setting.value for setting in read_config() if setting.key == NOTIFY_URL)
    return os.environ.get("GPUPLAN_NOTIFY_URL") or next(configured, None)
