from collections.abc import Iterable

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.planning.plan import Route
from cutlass_conv.planning.request import Task


def routes(task: Task, info: DeviceInfo) -> Iterable[Route]:
    return ()
