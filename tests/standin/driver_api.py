"""The driver's contexts, modules and launches. Each launch runs in the sanitizing simulator."""

import ctypes
import dataclasses
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint

from opgen.runtime import simulator
from standin import images, machine, native, record
from standin.machine import StandinError
from standin.native import serves
from standin.runtime_api import IntOut, Word, WordOut, current_device

_DEFAULT_SHARED = 48 * 1024
_MAX_THREADS, _MAX_DYNAMIC_SHARED = 0, 8  # CU_FUNC_ATTRIBUTE_*


@dataclasses.dataclass
class _Function:
    name: str
    device: int
    image: images.Image
    c_name: ctypes.Array[ctypes.c_char]
    static_shared: int
    most_dynamic_shared: int


_modules: dict[int, tuple[int, images.Image]] = {}
_functions: dict[int, _Function] = {}
_handles: dict[tuple[int, str], int] = {}  # a module has one function of each name, whose attributes last


@serves("cuDeviceGet", context=False)
def _device(result: IntOut, device: c_int) -> None:
    result[0] = device


@serves("cuCtxGetDevice")
def _device_of_context(result: IntOut) -> None:
    result[0] = current_device()


@serves("cuDevicePrimaryCtxRetain", context=False)
def _retain_context(context: WordOut, device: c_int) -> None:
    context[0] = native.core.standin_create_context(device)


@serves("cuDevicePrimaryCtxGetState", context=False)
def _context_state(device: c_int, flags: IntOut, active: IntOut) -> None:
    flags[0], active[0] = 0, device in contexts()


def contexts() -> set[int]:
    """The devices on which the process has a context."""
    bits = c_int.in_dll(native.core, "standin_contexts").value
    return {device for device in range(len(machine.ARCHITECTURES)) if bits >> device & 1}


@serves("cuModuleLoadData")
def _load_module(module: WordOut, address: Word) -> None:
    image, device = images.read(address), current_device()
    if not image.runs_on(machine.ARCHITECTURES[device]):
        raise StandinError(f"device {device} is sm_{machine.ARCHITECTURES[device]}, not sm_{image.architecture}")
    module[0] = handle = next(machine.handles)
    _modules[handle] = device, image


@serves("cuModuleUnload", context=False)
def _unload_module(module: Word) -> None:
    del _modules[module]


@serves("cuModuleGetFunction")
def _get_function(function: WordOut, module: Word, c_name: c_char_p) -> None:
    (device, image), name = _modules[module], c_name.decode()
    if name not in image.kernels:
        raise StandinError(f"the module has no kernel {name!r}")
    function[0] = handle = _handles.setdefault((module, name), next(machine.handles))
    label, static = ctypes.create_string_buffer(c_name), image.static_shared.get(name, 0)
    _functions.setdefault(handle, _Function(name, device, image, label, static, _DEFAULT_SHARED - static))


@serves("cuFuncGetName", context=False)
def _function_name(name: WordOut, handle: Word) -> None:
    name[0] = ctypes.addressof(_functions[handle].c_name)


@serves("cuFuncGetParamInfo", context=False)
def _parameter(handle: Word, index: c_size_t, offset: WordOut, size: WordOut) -> None:
    function = _functions[handle]
    offset[0], size[0] = function.image.kernels[function.name][index]


@serves("cuFuncGetAttribute")
def _get_attribute(value: IntOut, attribute: c_int, handle: Word) -> None:
    value[0] = {_MAX_THREADS: 1024, _MAX_DYNAMIC_SHARED: _functions[handle].most_dynamic_shared}[attribute]


@serves("cuFuncSetAttribute")
def _set_attribute(handle: Word, attribute: c_int, value: c_int) -> None:
    function = _functions[handle]
    if attribute != _MAX_DYNAMIC_SHARED:
        raise StandinError(f"the stand-in cannot set a function's attribute {attribute}")
    if not 0 <= value <= machine.shared_bytes(function.device) - function.static_shared:
        raise StandinError(f"the device cannot give {function.name} {value} bytes of dynamic shared memory")
    function.most_dynamic_shared = value


@serves("standin_launch")
def _launch(handle: Word, geometry: POINTER(c_uint), stream: Word, params: Word, extra: Word) -> None:
    function, device = _functions[handle], current_device()
    grid, grid_y, grid_z, block, block_y, block_z, shared = geometry[:7]
    if (grid_y, grid_z, block_y, block_z) != (1, 1, 1, 1):
        raise StandinError("the simulator runs only one-dimensional launches")
    if shared > (most := function.most_dynamic_shared):
        raise StandinError(f"{function.name} may have {most} bytes of dynamic shared memory, not {shared}")
    if not (0 < grid < 2**31 and 0 < block <= 1024):
        raise StandinError(f"{grid} blocks of {block} threads is not a valid launch")
    if function.device != device:
        raise StandinError(f"{function.name} was loaded on device {function.device}, but device {device} is current")
    machine.require_stream_of(device, stream)
    args = record.read_arguments(function.image.kernels[function.name], params, extra)
    launch = record.Launch(function.name, device, stream, grid, block, shared, args)
    if function.image.source:
        for launches in list(record.recorders.values()):
            launches.append(launch)
    machine.submit(stream, lambda: _execute(function.image, launch))


def _execute(image: images.Image, launch: record.Launch) -> None:
    """Runs a launch, which may touch only the live allocations of its device that its pointer arguments lead into."""
    kernel = image.load().kernel(launch.name)
    reached: dict[machine.Allocation, str] = {}  # this also keeps their memory alive during the run
    for index, (code, data) in enumerate(zip(kernel.formats, launch.args, strict=True)):
        if code == "P" and (pointer := int.from_bytes(data, "little")):
            allocation = machine.find(pointer)
            if allocation is None or allocation.device not in (launch.device, None):
                raise StandinError(
                    f"{launch.name}: argument {index}, {pointer:#x}, points to no live memory of device {launch.device}"
                )
            reached.setdefault(allocation, f"argument {index}")
        elif code == "s" or image.ptx:  # a table or an untyped word, any of whose words may be a pointer
            words = {int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)}
            found = filter(None, (machine.find(word) for word in words if word >> 24))
            reached |= {a: f"argument {index}" for a in found if a.device == launch.device}
    if launch.name.startswith("cupy_concatenate"):  # it reads its inputs' addresses from a table in device memory
        reached = {a: "an input" for a in list(machine.allocations.values()) if a.device == launch.device} | reached
    buffers = [simulator.Buffer(name, a.address, a.nbytes, True, False) for a, name in reached.items()]
    kernel.launch_packed(launch.grid, launch.block, launch.args, buffers, launch.shared)
