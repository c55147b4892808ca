// Fake CUDA libraries for a machine with no GPU. Every call is logged, memory is the host's, and no kernel runs.
// These are the functions whose results matter. fake_cuda.py adds the rest, which only report success.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The headers take these from the compiler's package, which is not installed.
#define __device_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__ __align__
#include <driver_types.h>

char calls[1 << 24];  // one line per call
size_t used;

int log_call(const char *name, const char *detail) {
    if (used < sizeof calls - 200) used += sprintf(calls + used, "%s%s\n", name, detail);
    return 0;
}

#define OK return log_call(__func__, "")
#define ALLOCATES(name) int name(void **address, size_t size) { *address = calloc(size + 1, 1); OK; }
#define CREATES(name) int name(void **handle) { *handle = malloc(1); OK; }
#define RETURNS(name, value) int name(int *result) { *result = value; OK; }

ALLOCATES(cudaMalloc) ALLOCATES(cudaMallocHost) ALLOCATES(cudaHostAlloc)
CREATES(cudaStreamCreateWithFlags) CREATES(cudaEventCreate) CREATES(cudaEventCreateWithFlags)
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cudnnCreate) CREATES(cudnnCreateTensorDescriptor)
CREATES(__cudaGetKernel)
RETURNS(cudaGetDeviceCount, 1) RETURNS(cudaGetDevice, 0) RETURNS(cudaDriverGetVersion, 13000)
RETURNS(cudaRuntimeGetVersion, 13000) RETURNS(cudaDeviceGetAttribute, 1024)
RETURNS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 1)

size_t cudnnGetVersion(void) { return 91000; }
const char *cudaGetErrorString(int error) { return "fake"; }
const char *cudaGetErrorName(int error) { return "fake"; }
int cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = 1ul << 36; OK; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; OK; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *result) {
    *result = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    OK;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *result) {
    *result = (struct cudaDeviceProp){
        .name = "fake", .major = 9, .warpSize = 32, .multiProcessorCount = 132, .totalGlobalMem = 1ul << 36,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 49152,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
    };
    OK;
}

int cudaMemcpy(void *target, const void *source, size_t size) { memcpy(target, source, size); OK; }

int cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    memcpy(target, source, size);
    return log_call(__func__, kind == cudaMemcpyDeviceToDevice ? "" : " with the host");
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return log_call(__func__, stream ? "" : " on the default stream");
}
