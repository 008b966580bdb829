"""Settings for the store's location and for data retention."""

from pathlib import Path

from pydantic import Field, SecretStr

from ivrasv.common.config import SettingsModel


class StoreSettings(SettingsModel):
    url: SecretStr | None = Field(
        default=None,
        description="The postgresql:// URL of the database, which may list a primary and its standbys. By "
        "default, the store is a SQLite file in the data directory.",
    )
    pool_size: int = Field(
        default=5, ge=2, le=100, description="The most connections that one process opens to PostgreSQL."
    )
    redis_url: SecretStr | None = Field(
        default=None,
        description="The redis://, rediss:// or unix:// URL of a Redis server, which caches speaker models.",
    )
    master_key: Path | None = Field(
        default=None, description="The master key file. By default, it is master.key in the data directory."
    )
    erasure_list: Path | None = Field(
        default=None,
        description="The journal of erasures, revocations and other audited actions, which a restore "
        "replays. By default, it is erasures.jsonl in the data directory.",
    )

    def get_key_path(self, data_directory: Path) -> Path:
        return self.master_key or data_directory / "master.key"

    def get_journal_path(self, data_directory: Path) -> Path:
        return self.erasure_list or data_directory / "erasures.jsonl"


class PrivacySettings(SettingsModel):
    expire_after_days: int = Field(
        default=1095, ge=1, description="The number of days without use after which a voice is erased."
    )
    keep_calls_days: int = Field(
        default=90, ge=1, description="The number of days for which call records are kept."
    )
    keep_audio_days: int = Field(
        default=0,
        ge=0,
        description="The number of days for which encrypted verification audio is kept. 0 stores none.",
    )
    mask_callers: bool = Field(
        default=True, description="Whether logs show only the last digits of a caller ID."
    )
