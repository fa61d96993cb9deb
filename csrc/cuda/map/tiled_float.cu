// The tiled kernels that compute in float. Each type has a file, so that they build side by side.
#include "cuda/map/tiled.cuh"

template void torchreparam::cuda::launch_plan<float>(int, const Plan&, int, int);
