"""A Redis cache of sealed speaker models. Every Redis failure counts as a cache miss."""

from ivrasv.common.limits import SECONDS_PER_DAY
from ivrasv.store.redis_client import FailSafeRedis

MODEL_TTL_SECONDS = 7 * SECONDS_PER_DAY


class ModelCache:
    def __init__(self, redis: FailSafeRedis) -> None:
        self._redis = redis

    def get_model(self, subject: str, model_id: str) -> bytes | None:
        cache_key = _format_cache_key(subject, model_id)
        sealed_model: bytes | None = self._redis.try_execute(lambda client: client.get(cache_key))
        return sealed_model

    def put_model(self, subject: str, model_id: str, sealed_model: bytes) -> None:
        cache_key = _format_cache_key(subject, model_id)
        self._redis.try_execute(lambda client: client.set(cache_key, sealed_model, ex=MODEL_TTL_SECONDS))

    def delete_models(self, subject: str, model_ids: list[str]) -> None:
        if cache_keys := [_format_cache_key(subject, model_id) for model_id in model_ids]:
            self._redis.try_execute(lambda client: client.delete(*cache_keys))


def _format_cache_key(subject: str, model_id: str) -> str:
    return f"ivrasv:model:{subject}:{model_id}"
