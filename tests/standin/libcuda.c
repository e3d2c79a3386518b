// The stand-in's libcuda.so.1. It keeps each thread's current context and hands the rest to driver_api.py.
// What a launch passes through stays in C, so that timings on the idle stand-in are CuPy's and opgen's own.
#include <stddef.h>
#include <stdint.h>

enum { SUCCESS = 0, INVALID_CONTEXT = 201, FIRST_CONTEXT = 0xC000 };

// The driver calls that Python serves. A handler returns its result, or -1 with a message in `last_error`.
int64_t (*standin_load_module)(const void* image);
int64_t (*standin_get_function)(int64_t module, const char* name);
int64_t (*standin_launch)(int64_t function, const unsigned* geometry, uint64_t stream, void** params, void** extra);
int64_t (*standin_function_name)(int64_t function);
int64_t (*standin_parameter)(int64_t function, size_t index);  // offset << 32 | size
int64_t (*standin_set_attribute)(int64_t function, int attribute, int value);
int standin_idle;

static _Thread_local int chosen_device;
static _Thread_local intptr_t context;  // FIRST_CONTEXT + device; a new thread has none
static _Thread_local char last_error[8192];

char* standin_last_error(void) { return last_error; }
int standin_get_device(void) { return context ? (int)(context - FIRST_CONTEXT) : chosen_device; }
void standin_set_device(int device) { context = FIRST_CONTEXT + (chosen_device = device); }
void standin_ensure_context(void) { context = FIRST_CONTEXT + standin_get_device(); }

static int status(int64_t result) { return result < 0 ? 1 /* CUDA_ERROR_INVALID_VALUE */ : SUCCESS; }

int cuGetErrorName(int error, const char** name) {
    *name = error == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : "STANDIN_ERROR";
    return SUCCESS;
}

int cuGetErrorString(int error, const char** text) {
    *text = error == INVALID_CONTEXT ? "this thread has no current context" : last_error;
    return SUCCESS;
}

int cuCtxGetCurrent(intptr_t* current) {
    *current = context;
    return SUCCESS;
}

int cuCtxSetCurrent(intptr_t chosen) {
    context = chosen;
    return SUCCESS;
}

int cuModuleLoadData(int64_t* module, const void* image) {
    if (!context) return INVALID_CONTEXT;
    int64_t result = standin_load_module(image);
    if (result >= 0) *module = result;
    return status(result);
}

int cuModuleUnload(int64_t module) { return SUCCESS; }

int cuModuleGetFunction(int64_t* function, int64_t module, const char* name) {
    if (!context) return INVALID_CONTEXT;
    return status(*function = standin_get_function(module, name));
}

int cuFuncGetName(const char** name, int64_t function) {
    int64_t result = standin_function_name(function);
    *name = (const char*)result;
    return status(result);
}

int cuFuncGetParamInfo(int64_t function, size_t index, size_t* offset, size_t* size) {
    int64_t result = standin_parameter(function, index);
    *offset = result >> 32;
    *size = result & 0xffffffff;
    return status(result);
}

int cuFuncSetAttribute(int64_t function, int attribute, int value) {
    if (!context) return INVALID_CONTEXT;
    return status(standin_set_attribute(function, attribute, value));
}

int cuLaunchKernel(int64_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, uint64_t stream, void** params,
                   void** extra) {
    if (!context) return INVALID_CONTEXT;
    if (standin_idle) return SUCCESS;
    const unsigned geometry[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes};
    return status(standin_launch(function, geometry, stream, params, extra));
}
