from contextlib import closing

import pytest
from pydantic import SecretStr

from ivrasv.errors import ConfigError
from ivrasv.store import redis_client
from ivrasv.store.redis_client import FailSafeRedis


def test_full_redis_is_down_but_serves_reads_and_deletions(redis_server, monkeypatch):
    monkeypatch.setattr(redis_client, "RETRY_DELAY_SECONDS", 600)
    redis_server.client.set("old", "model")
    redis_server.client.config_set("maxmemory", 1)
    with closing(FailSafeRedis(SecretStr(redis_server.url))) as redis:
        assert redis.try_execute(lambda client: client.set("new", "model")) is None
        assert redis.get_state() == "down"
        assert redis.try_execute(lambda client: client.get("old")) == b"model"
        assert redis.try_execute(lambda client: client.delete("old")) == 1


@pytest.mark.parametrize("option", ["timeout=5", "ssl_cert_reqs=none", "decode_responses=True"])
def test_unusable_url_option_is_rejected_before_connecting(option):
    with pytest.raises(ConfigError, match=f"store.redis_url.*{option.partition('=')[0]}") as error:
        FailSafeRedis(SecretStr(f"redis://:hunter2@127.0.0.1:1?{option}"))
    assert "hunter2" not in str(error.value)
