// Switching between stacks: in assembly on x86-64 and aarch64, with _setjmp elsewhere or under SIMT_PORTABLE.
//
// `prepare` readies a context to call `entry`, which never returns, on the stack between `bottom` and `top`.
// `switch_context` suspends the caller in `from` and resumes `to`.
#pragma once

#include "abi.h"

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(SIMT_PORTABLE)

#ifdef __APPLE__
#define SIMT_SWITCH_LABEL ".text\n.p2align 4\n.globl _simt_switch\n.private_extern _simt_switch\n_simt_switch:\n"
#define SIMT_SWITCH_END ""
#else
#define SIMT_SWITCH_LABEL                                                       \
    ".pushsection .text\n.p2align 4\n.globl simt_switch\n.hidden simt_switch\n" \
    ".type simt_switch, %function\nsimt_switch:\n"
#define SIMT_SWITCH_END ".popsection\n"
#endif

// Pushes the callee-saved registers, changes the stack pointer, and pops the other context's.
extern "C" __attribute__((visibility("hidden"))) void simt_switch(void** save, void* resume);

namespace simt {

#ifdef __x86_64__
asm(SIMT_SWITCH_LABEL R"(
    pushq %rbp
    pushq %rbx
    pushq %r12
    pushq %r13
    pushq %r14
    pushq %r15
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    popq %r15
    popq %r14
    popq %r13
    popq %r12
    popq %rbx
    popq %rbp
    ret
)" SIMT_SWITCH_END);
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;  // the last word stands for the return address of `entry`
#else
asm(SIMT_SWITCH_LABEL R"(
    sub sp, sp, #160
    stp x19, x20, [sp, #0]
    stp x21, x22, [sp, #16]
    stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]
    stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]
    stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0]
    ldp x21, x22, [sp, #16]
    ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]
    ldp x27, x28, [sp, #64]
    ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]
    ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
)" SIMT_SWITCH_END);
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
#endif

struct Context {
    void* stack_pointer;
};

inline void prepare(Context& context, char*, char* top, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(top) - FRAME_WORDS;
    __builtin_memset(frame, 0, FRAME_WORDS * sizeof(void*));
    frame[RETURN_WORD] = reinterpret_cast<void*>(entry);
    context.stack_pointer = frame;
}

inline void switch_context(Context& from, Context& to) { simt_switch(&from.stack_pointer, to.stack_pointer); }

}  // namespace simt

#else

#include <setjmp.h>
#include <ucontext.h>

namespace simt {

// swapcontext makes a system call on every switch, so a ucontext only starts a fiber.
struct Context {
    jmp_buf registers;
    ucontext_t* start = nullptr;
};

inline void prepare(Context& context, char* bottom, char* top, void (*entry)()) {
    context.start = reinterpret_cast<ucontext_t*>(bottom);  // dead long before the stack could grow down to it
    getcontext(context.start);
    context.start->uc_stack.ss_sp = context.start + 1;
    context.start->uc_stack.ss_size = top - reinterpret_cast<char*>(context.start + 1);
    context.start->uc_link = nullptr;
    makecontext(context.start, entry, 0);
}

__attribute__((noinline)) inline void switch_context(Context& from, Context& to) {
    from.start = nullptr;
    if (_setjmp(from.registers)) return;
    if (to.start) setcontext(to.start);
    _longjmp(to.registers, 1);
}

}  // namespace simt

#endif
