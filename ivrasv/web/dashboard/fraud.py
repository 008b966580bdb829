"""The watchlist page, and the actions that mark a call as fraud and undo the mark."""

from typing import Annotated, Literal

from fastapi import Form, Request, Response

from ivrasv.store.errors import NotFoundError
from ivrasv.web.auth import ActorDep, Permission
from ivrasv.web.dashboard.auth import create_page_router
from ivrasv.web.dashboard.rendering import build_url, redirect_with_message, render_page
from ivrasv.web.dependencies import AdminDep
from ivrasv.web.params import Cursor, FormCheckbox

read_router = create_page_router(Permission.READ)
manage_router = create_page_router(Permission.MANAGE)
admin_router = create_page_router(Permission.ADMINISTER)
ROUTERS = (read_router, manage_router, admin_router)

PAGE_SIZE = 50


@read_router.get("/watchlist")
def list_watchlist(request: Request, admin: AdminDep, offset: Cursor = 0, entry: str = "") -> Response:
    """List one page of entries, newest first, or only the entry whose id is `entry`."""
    if entry:
        entries = [listed for listed in admin.system.list_watchlist() if listed.id == entry]
        if not entries:
            raise NotFoundError(f"The entry {entry[:80]!r} is no longer on the watchlist.")
    else:
        # The extra row shows whether there is a next page.
        entries = admin.system.list_watchlist(offset, PAGE_SIZE + 1, newest_first=True)
    next_offset = offset + PAGE_SIZE if len(entries) > PAGE_SIZE else None
    return render_page(
        request, "watchlist", entries=entries[:PAGE_SIZE], offset=offset, next_offset=next_offset
    )


@admin_router.post("/watchlist/{entry_id}/remove")
def remove_watchlist_entry(request: Request, admin: AdminDep, actor: ActorDep, entry_id: str) -> Response:
    admin.system.remove_watchlist_entry(entry_id, actor=actor)
    return redirect_with_message(request, build_url("watchlist"), "The voice is removed from the watchlist.")


@manage_router.post("/calls/{call_id}/fraud")
def mark_fraud(
    request: Request, admin: AdminDep, actor: ActorDep, call_id: str, list_voice: FormCheckbox = False
) -> Response:
    """Mark the call. Without `list_voice`, the service decides whether to add the voice to the watchlist."""
    report = admin.fraud.mark_fraud(call_id, list_voice=list_voice or None, actor=actor)
    return redirect_with_message(
        request,
        build_url("calls", call_id),
        "The call is marked as fraud.",
        "The account is suspended." if report.suspended else "",
        "Its voice and consent are withdrawn." if report.enrolment_removed else "",
        f"Model updates undone: {report.adaptations_undone}." if report.adaptations_undone else "",
        f"The voice is {'' if report.watchlist_entries else 'not '}on the watchlist.",
    )


@manage_router.post("/calls/{call_id}/undo-fraud")
def unmark_fraud(
    request: Request,
    admin: AdminDep,
    actor: ActorDep,
    call_id: str,
    next_page: Annotated[Literal["call", "watchlist"], Form()] = "call",
) -> Response:
    report = admin.fraud.unmark_fraud(call_id, actor=actor)
    return redirect_with_message(
        request,
        build_url("watchlist") if next_page == "watchlist" else build_url("calls", call_id),
        "The fraud mark is undone.",
        "The account is no longer suspended." if report.unsuspended else "",
        "Its voice and consent are restored." if report.enrolment_restored else "",
        f"Model updates restored: {report.adaptations_restored}." if report.adaptations_restored else "",
        "The voice is removed from the watchlist." if report.watchlist_entries_removed else "",
    )
