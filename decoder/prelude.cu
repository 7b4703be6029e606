/* What the kernels take from CUDA. Apart from this they are plain C, in which the simulated driver runs them
 * one thread after another. So no thread of a kernel depends on another. */
#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK_THREADS)
#define HELPER static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
/* After a plain cast, each access would first find out which kind of memory it is in. */
#define DEVICE_POINTER(address, bytes) __cvta_global_to_generic(address)

HELPER unsigned short float16_from(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
