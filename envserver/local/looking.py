"""Makes the previews of a group's environments, and answers the viewer's `look` requests."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from rollcast.envserver.local.observations import ObservationReader
from rollcast.envserver.local.render import Frames
from rollcast.envserver.recipe import Recipe
from rollcast.proto.codec import Message, ProtocolError, numbered
from rollcast.proto.previews import MAX_PREVIEWS, MAX_SIDE, Preview, previews_to_message
from rollcast.proto.spaces import Leaves

log = logging.getLogger(__name__)


class Previewer:
    """Renders a group's environments, or draws their observations once rendering has failed."""

    def __init__(
        self,
        recipe: Recipe,
        reader: ObservationReader,
        render: Callable[[Sequence[int], bool], list[Frames]],
    ) -> None:
        self._name = recipe.id
        self._can_render = recipe.renders
        self._reader = reader
        self._render = render

    def look(
        self,
        envs: Sequence[int],
        every_frame: bool,
        observation: Leaves,
        lengths: np.ndarray,
        returns: np.ndarray,
    ) -> list[Preview]:
        """Return a preview of each of `envs`. The last three arguments are the whole group's."""
        from rollcast.envserver.local.pictures import draw_observation  # it loads OpenCV

        reader = self._reader
        previews = []
        for env, rendered in zip(envs, self._try_to_render(envs, every_frame), strict=True):
            frames = rendered
            numbers = None
            if not rendered:
                leaves = [leaf[env] for leaf in observation]
                picture, numbers = draw_observation(leaves, reader.leaves, reader.observation_space)
                frames = [picture]
            progress = lengths.item(env), returns.item(env)
            previews.append(Preview(frames, bool(rendered), *progress, numbers))
        return previews

    def _try_to_render(self, envs: Sequence[int], every_frame: bool) -> list[Frames]:
        try:
            if self._can_render:
                return self._render(envs, every_frame)
        except Exception as error:
            self._can_render = False
            log.warning("Cannot render %s, so showing observations: %r", self._name, error)
        return [[] for _ in envs]


def answer_look(
    request: Message, look: Callable[[Sequence[int]], list[Preview]], size: int, at: list[int]
) -> Message:
    """Reply with a group's pictures, unless the viewer has seen the [epoch, seq] in `at`."""
    from rollcast.envserver.local.pictures import to_jpeg  # it loads OpenCV

    envs = request.field("envs", list)
    side = request.field("side", int)
    if not all(type(env) is int and 0 <= env < size for env in envs):
        raise ProtocolError(f"`envs` must be numbers from 0 to {size - 1}.")
    if len(envs) > MAX_PREVIEWS or len(set(envs)) < len(envs) or not 0 < side <= MAX_SIDE:
        raise ProtocolError(
            f"A look takes up to {MAX_PREVIEWS} different `envs`, and a `side` up to {MAX_SIDE}."
        )
    previews = [] if request.fields.get("seen") == at else look(envs)
    if request.fields.get("exact"):
        pictures = numbered("picture", [preview.frames[-1] for preview in previews])
        return Message("looked", {"at": at}, pictures)
    jpegs = [preview._replace(frames=[to_jpeg(preview.frames[-1], side)]) for preview in previews]
    return previews_to_message(jpegs, at=at)
