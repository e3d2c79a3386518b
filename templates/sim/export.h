// Describes a kernel's parameters to Python, and calls it with packed arguments.
#pragma once

#include "abi.h"

// The loader appends one of these to the text for each kernel.
#define SIMT_EXPORT(kernel)                                                                    \
    extern "C" __attribute__((visibility("default"))) const ::simt::Export simt_export_##kernel = \
        ::simt::describe<&::kernel>(&::kernel);

namespace simt {

template <class T> constexpr char FORMAT = 's';  // a struct: raw bytes
template <class T> constexpr char FORMAT<T*> = 'P';
template <> constexpr char FORMAT<bool> = '?';
template <> constexpr char FORMAT<signed char> = 'b';
template <> constexpr char FORMAT<unsigned char> = 'B';
template <> constexpr char FORMAT<short> = 'h';
template <> constexpr char FORMAT<unsigned short> = 'H';
template <> constexpr char FORMAT<int> = 'i';
template <> constexpr char FORMAT<unsigned> = 'I';
template <> constexpr char FORMAT<long> = 'q';
template <> constexpr char FORMAT<unsigned long> = 'Q';
template <> constexpr char FORMAT<long long> = 'q';
template <> constexpr char FORMAT<unsigned long long> = 'Q';
template <> constexpr char FORMAT<float> = 'f';
template <> constexpr char FORMAT<double> = 'd';

template <class T>
inline T take(const char*& cursor) {
    T value;
    __builtin_memcpy(&value, cursor, sizeof value);
    cursor += sizeof value;
    return value;
}

template <auto kernel, class... Parameters>
struct Call {
    static constexpr char formats[] = {FORMAT<Parameters>..., '\0'};
    static constexpr unsigned sizes[] = {sizeof(Parameters)..., 0};

    Call(Parameters... arguments) { kernel(arguments...); }

    // Braces evaluate left to right, which the arguments of a plain call do not.
    static void run([[maybe_unused]] const char* cursor) { Call{take<Parameters>(cursor)...}; }
};

template <auto kernel, class... Parameters>
constexpr Export describe(void (*)(Parameters...)) {
    using Described = Call<kernel, Parameters...>;
    return {Described::run, Described::formats, Described::sizes};
}

}  // namespace simt
