// What Python hands to the runtime and gets back. opgen/runtime/simulator/__init__.py mirrors these structs.
#pragma once

#include <cstdarg>
#include <cstdio>

#include "abi.h"

namespace simt {

constexpr unsigned MOST_THREADS = 1024;
constexpr int WIDTHS = 8;  // accesses of 1, 2, 4, ... 128 bytes

struct Launch {
    const Export* kernel;
    const char* arguments;
    unsigned grid, block;
    unsigned shared;  // bytes of dynamic shared memory
};

struct Buffer {
    const char* name;
    Address address;
    Bits size;
    bool writable, must_write;
};

struct Traffic {
    Bits bytes_read, bytes_written, requests, request_sectors, bank_conflicts;
    Bits bytes_by_width[WIDTHS];
};

// Where and why a launch stopped.
struct Fault {
    int line, other_line;  // 0 if there is none
    int block, thread;     // -1 if there is none
    bool out_of_memory;
    char text[512];

    // Returns false, for a failed check to return in turn.
    __attribute__((format(printf, 4, 5), cold)) bool describe(int at, int other, const char* format, ...) {
        line = at;
        other_line = other;
        block = thread = -1;
        out_of_memory = false;
        va_list values;
        va_start(values, format);
        std::vsnprintf(text, sizeof text, format, values);
        va_end(values);
        return false;
    }
};

}  // namespace simt
