// Marks a function that both back ends compile from one source.
#pragma once

#ifdef __CUDACC__
#define DEEPPIPE_HOST_DEVICE __host__ __device__
#else
#define DEEPPIPE_HOST_DEVICE
#endif
