"""API routes that add a confirmed call to its account's speaker model, and remove it again."""

from ivrasv.services.phone_learning import LearningStatus
from ivrasv.web.auth import ActorDep, Permission, create_api_router
from ivrasv.web.dependencies import ServiceDep
from ivrasv.web.errors import describe_error_responses
from ivrasv.web.params import AccountIdFilter

read_router = create_api_router(Permission.READ)
manage_router = create_api_router(Permission.MANAGE)
ROUTERS = (read_router, manage_router)

_PATH = "/calls/{call_id}/learn"
_NOT_FOUND = describe_error_responses(404)
_CONFLICT = describe_error_responses(409)


@read_router.get(_PATH, operation_id="show_learning_status", responses=_NOT_FOUND)
def show_learning_status(service: ServiceDep, call_id: str) -> LearningStatus:
    """Return whether a call can be learned, or who confirmed it and when."""
    return service.phone_learning.get_status(call_id)


@manage_router.post(_PATH, operation_id="learn_call", responses=_NOT_FOUND | _CONFLICT)
def learn_call(
    service: ServiceDep, actor: ActorDep, call_id: str, account: AccountIdFilter = None
) -> LearningStatus:
    """Add an identified caller's answers to the account's model. `account`, if given, must be the call's."""
    return service.phone_learning.learn_call(call_id, actor=actor, account_id=account)


@manage_router.delete(_PATH, operation_id="unlearn_call", responses=_NOT_FOUND | _CONFLICT)
def unlearn_call(service: ServiceDep, actor: ActorDep, call_id: str) -> LearningStatus:
    """Restore the model that the account had before the call was learned."""
    return service.phone_learning.unlearn_call(call_id, actor=actor)
