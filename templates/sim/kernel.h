// Included ahead of a .cu text, so that the host's C++ compiler can build it.
//
// No library header is included, since they would take most of the build time. Names in a spec become local names in
// the text, so whatever CUDA itself does not define stays in the namespace `simt`.
#pragma once

#define OPGEN_SIM 1
#undef linux
#undef unix
#undef i386

// Clang does not understand the flag that makes this warning an error in GCC.
#ifdef __clang__
#pragma clang diagnostic error "-Wframe-larger-than"
#endif

#include "abi.h"
#include "cuda_builtins.h"
#include "cuda_math.h"
#include "export.h"
#include "guarded.h"
#include "tensor_twins.h"
#include "twins.h"
