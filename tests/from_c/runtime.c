/* Takes the place of CUDA's runtime under the launchers, and hands each launch and allocation to Python. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

typedef struct { unsigned x, y, z; } dim3;

int (*on_launch)(const char* name, unsigned grid, unsigned block, void** arguments, size_t shared, void* stream);
void* (*on_allocate)(size_t bytes);

static struct { const void* function; const char* name; } registered[256];
static int count;
static const void* opted_in;

int cudaFuncSetAttribute(const void* function, int attribute, int bytes) { return opted_in = function, attribute != 8; }

/* nvcc's code registers each kernel's name. One from the host's compiler is an exported function. */
int cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared, void* stream) {
    Dl_info found = {0};
    dladdr(function, &found);
    for (int i = 0; i < count; ++i) {
        if (registered[i].function == function) found.dli_sname = registered[i].name;
    }
    if (grid.y * grid.z * block.y * block.z != 1 || (shared > 48 * 1024 && opted_in != function)) return 1;
    return on_launch(found.dli_sname, grid.x, block.x, arguments, shared, stream);
}

int cudaMalloc(void** address, size_t bytes) { return *address = on_allocate(bytes), 0; }
int cudaMemcpy(void* to, const void* from, size_t bytes, int kind) { return memcpy(to, from, bytes), 0; }
const char* cudaGetErrorString(int status) { return "failed"; }

void __cudaRegisterFunction(void** binary, const void* function, char* symbol, const char* name) {
    registered[count].function = function;
    registered[count++].name = name;
}
void** __cudaRegisterFatBinary(void* image) { return image; }
void __cudaRegisterFatBinaryEnd(void** binary) {}
void __cudaUnregisterFatBinary(void** binary) {}
