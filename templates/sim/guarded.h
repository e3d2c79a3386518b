// More twins, for a text that keeps its helpers under `#ifndef OPGEN_SIM`, as packages of plan format 3 do.
#pragma once

#include "twins.h"

#define CALLER __builtin_LINE()

template <class T, int N>
struct Vec;

template <int N, class T>
inline Vec<T, N> load(const T* address, int line = __builtin_LINE()) {
    return simt::read<Vec<T, N>>(address, line);
}

template <class T, int N>
inline void store(T* address, Vec<T, N> value, int line = __builtin_LINE()) {
    simt::write(address, value, line);
}

constexpr bool TAKE_TURNS = true;

inline void next_pass() { ++simt::mutable_self()->pass; }
