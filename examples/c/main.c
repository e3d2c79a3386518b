/* RMSNorm of three rows, forward and backward, with no Python. CMakeLists.txt says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "launchers.h"

#define NORM(function) rms_norm_float32_feature8_weight_##function

enum { ROWS = 3, FEATURES = 8, ELEMENTS = ROWS * FEATURES };

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "%s. %s\n", cudaGetErrorString(status), opgen_last_error());
    exit(1);
}

static void* allocate(size_t bytes) {
    void* memory;
    check(cudaMalloc(&memory, bytes));
    return memory;
}

/* start, start + step, and so on, on the device */
static float* ramp(int count, float start, float step) {
    float host[ELEMENTS], *device = allocate(count * sizeof(float));
    for (int i = 0; i < count; ++i) host[i] = start + i * step;
    check(cudaMemcpy(device, host, count * sizeof(float), cudaMemcpyHostToDevice));
    return device;
}

static void print(const char* name, const float* device, int count) {
    float host[ELEMENTS];
    check(cudaMemcpy(host, device, count * sizeof(float), cudaMemcpyDeviceToHost));
    printf("%s", name);
    for (int i = 0; i < count; ++i) printf(" %.9g", host[i]);
    printf("\n");
}

int main(void) {
    const float *x = ramp(ELEMENTS, -2, 0.25f), *weight = ramp(FEATURES, 1, 0.125f), *dy = ramp(ELEMENTS, 1, -0.5f);
    float *y = allocate(ELEMENTS * sizeof(float)), *dx = allocate(ELEMENTS * sizeof(float));
    float* dweight = allocate(FEATURES * sizeof(float));
    const size_t saved_bytes = NORM(saved_bytes)(ROWS), workspace_bytes = NORM(workspace_bytes)(ROWS);
    void *saved = allocate(saved_bytes), *workspace = allocate(workspace_bytes);

    check(NORM(forward)(x, weight, y, ROWS, 1e-6, saved, saved_bytes, workspace, workspace_bytes, 0));
    check(NORM(backward)(x, weight, dy, dx, dweight, ROWS, 1e-6, saved, saved_bytes, workspace, workspace_bytes, 0));

    print("y", y, ELEMENTS);
    print("dx", dx, ELEMENTS);
    print("dweight", dweight, FEATURES);
    return fflush(stdout);
}
