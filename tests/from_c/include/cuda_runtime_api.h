/* As much of CUDA's header as the launchers and the example use, for a machine that has no nvcc. */
#pragma once

#include <stddef.h>

typedef enum cudaError { cudaSuccess = 0, cudaErrorInvalidValue = 1 } cudaError_t;
typedef struct CUstream_st* cudaStream_t;
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2 };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

#ifdef __cplusplus
struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x) : x(x), y(1), z(1) {}
};

extern "C" {
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t);
#endif
cudaError_t cudaFuncSetAttribute(const void*, enum cudaFuncAttribute, int);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaMemcpy(void*, const void*, size_t, enum cudaMemcpyKind);
const char* cudaGetErrorString(cudaError_t);
#ifdef __cplusplus
}
#endif
