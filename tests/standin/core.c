// The part of the stand-in that is written in C: each thread's context and errors, and the calls of a warm launch.
// Those stay out of Python so that timings on the idle stand-in are CuPy's and opgen's own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INSUFFICIENT_DRIVER = 35, INVALID_CONTEXT = 201, FIRST_CONTEXT = 0xC000 };

int standin_idle;      // launches return at once
int standin_closed;    // the interpreter is exiting, so no handler may run
int standin_contexts;  // a bit for each device whose primary context exists

static _Thread_local int chosen_device;
static _Thread_local intptr_t context;  // FIRST_CONTEXT + device; a new thread has none
static _Thread_local int last_error;
static _Thread_local char message[8192];

// Contexts

int standin_device(void) { return context ? (int)(context - FIRST_CONTEXT) : chosen_device; }
int standin_has_context(void) { return context != 0; }

intptr_t standin_create_context(int device) {
    __atomic_or_fetch(&standin_contexts, 1 << device, __ATOMIC_RELAXED);
    return FIRST_CONTEXT + device;
}

// As the runtime does in every call that needs a context.
void standin_ensure_context(void) { context = standin_create_context(standin_device()); }

// Since CUDA 12, choosing a device creates its context.
void standin_set_device(int device) { context = standin_create_context(chosen_device = device); }

int cudaGetDevice(int* device) {
    *device = standin_device();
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

// Errors. Each one's text is the message of the handler that failed last in this thread.

int standin_fail(int status, const char* text, int remembered) {
    snprintf(message, sizeof message, "%s", text);
    if (remembered) last_error = status;
    return status;
}

const char* cudaGetErrorName(int status) {
    if (status == INSUFFICIENT_DRIVER) return "cudaErrorInsufficientDriver";
    return status == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : "STANDIN_ERROR";
}

const char* cudaGetErrorString(int status) { return message; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    const int status = last_error;
    last_error = SUCCESS;
    return status;
}

int cuGetErrorName(int status, const char** name) {
    *name = cudaGetErrorName(status);
    return SUCCESS;
}

int cuGetErrorString(int status, const char** text) {
    *text = message;
    return SUCCESS;
}

// Looking up the driver's functions by name

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* missing) {
    char versioned[256];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(driver, name) ?: dlsym(driver, versioned);
    if (missing) *missing = *function == NULL;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version, uint64_t flags, int* missing) {
    return cuGetProcAddress_v2(name, function, version, flags, missing);
}

// Launches

int standin_launch(uint64_t function, const unsigned* geometry, uint64_t stream, void** params, void** extra);

int cuLaunchKernel(uint64_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, uint64_t stream, void** params,
                   void** extra) {
    if (!context) return standin_fail(INVALID_CONTEXT, "this thread has no current context", 0);
    if (standin_idle) return SUCCESS;
    const unsigned geometry[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes};
    return standin_launch(function, geometry, stream, params, extra);
}

// Kernels that nvcc compiled into a library. Loading PyTorch registers tens of thousands.

typedef struct Registered {
    const void* stub;
    const char* name;
    struct Registered* next;
} Registered;

static Registered* registered;

void __cudaRegisterFunction(void* module, const void* stub, char* device_function, const char* name) {
    Registered* const entry = malloc(sizeof *entry);
    *entry = (Registered){stub, name, registered};
    registered = entry;
}

const char* standin_kernel_name(const void* stub) {
    for (const Registered* entry = registered; entry; entry = entry->next) {
        if (entry->stub == stub) return entry->name;
    }
    return "a kernel";
}

int __cudaGetKernel(const void** kernel, const void* stub) {
    *kernel = stub;
    return SUCCESS;
}

// `kernel<<<grid, block, shared, stream>>>` passes those four through this pair of calls.
typedef struct { unsigned x, y, z; } dim3;
static _Thread_local struct { dim3 grid, block; size_t shared; void* stream; } configuration;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
    configuration.grid = grid, configuration.block = block;
    configuration.shared = shared, configuration.stream = stream;
    return SUCCESS;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
    *grid = configuration.grid, *block = configuration.block;
    *shared = configuration.shared, *stream = configuration.stream;
    return SUCCESS;
}
