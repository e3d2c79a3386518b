// The simulator's entry points. This is compiled once, and runs the kernels of every other library.
//
// No thread and no lock outlives a launch, so a forked child can go on launching.

#if defined(__APPLE__) && defined(SIMT_PORTABLE)
#define _XOPEN_SOURCE 700  // for ucontext.h
#define _DARWIN_C_SOURCE
#endif

#include <pthread.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "launch.h"
#include "worker.h"

namespace simt {
namespace {

constexpr double SECONDS_PER_HELPER = 500e-6;  // the least work that pays for starting a thread
constexpr double SECONDS_PER_CLAIM = 100e-6;

std::atomic<Worker*> idle_workers[256];

// A worker, on loan from the idle ones: its stacks are already mapped and its fibers started.
class Loan {
  public:
    Loan() {
        for (auto& place : idle_workers) {
            if (place.load(std::memory_order_relaxed) && (worker_ = place.exchange(nullptr))) return;
        }
        worker_ = new Worker;
    }

    Loan(const Loan&) = delete;

    ~Loan() {
        for (auto& place : idle_workers) {
            Worker* empty = nullptr;
            if (place.compare_exchange_strong(empty, worker_)) return;
        }
        delete worker_;
    }

    Worker* operator->() const { return worker_; }

  private:
    Worker* worker_ = nullptr;
};

// The blocks of a launch that are still to run.
struct Backlog {
    const Launch& launch;
    Fault& first_fault;
    unsigned blocks_per_claim;
    std::atomic<Bits> next_block;
    std::atomic<bool> failed{false};

    void work(const Loan& worker, const Fault& fault) {
        while (!failed) {
            const Bits first = next_block.fetch_add(blocks_per_claim);
            if (first >= launch.grid) return;
            const Bits end = std::min<Bits>(first + blocks_per_claim, launch.grid);
            if (!worker->run(first, end) && !failed.exchange(true)) first_fault = fault;
        }
    }
};

// A helper that gets no memory leaves its share to the others.
void* help(void* shared) {
    Backlog& backlog = *static_cast<Backlog*>(shared);
    Loan worker;
    Fault fault;
    if (worker->begin_launch(backlog.launch, nullptr, fault)) backlog.work(worker, fault);
    return nullptr;
}

double seconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// The time that the first block takes decides how many cores share the rest.
bool run_spread(const Launch& launch, unsigned cores, Fault& reported) {
    Loan worker;
    Fault fault;
    const bool ready = worker->begin_launch(launch, nullptr, fault);
    const double start = seconds();
    if (!ready || !worker->run(0, 1)) {
        reported = fault;
        return false;
    }
    const double per_block = std::max(seconds() - start, 1e-7), blocks_left = launch.grid - 1;
    const double threads = std::min({per_block * blocks_left / SECONDS_PER_HELPER, blocks_left, double(cores)});
    Backlog backlog = {launch, reported, unsigned(SECONDS_PER_CLAIM / per_block) + 1, 1};
    std::vector<pthread_t> helpers;
    for (unsigned count = 2; count <= threads; ++count) {
        pthread_t helper;
        if (pthread_create(&helper, nullptr, help, &backlog) == 0) helpers.push_back(helper);
    }
    backlog.work(worker, fault);
    for (pthread_t helper : helpers) pthread_join(helper, nullptr);
    return !backlog.failed;
}

}  // namespace

#define SIMT_ENTRY extern "C" __attribute__((visibility("default")))

// Both launches return false, with `fault` filled in, if they stopped early.
SIMT_ENTRY bool simt_launch(const Export* kernel, const char* arguments, unsigned grid, unsigned block, unsigned shared,
                            unsigned cores, Fault* fault) {
    return run_spread({kernel, arguments, grid, block, shared}, cores, *fault);
}

// `traffic` is null, or zeros to count into.
SIMT_ENTRY bool simt_launch_checked(const Export* kernel, const char* arguments, unsigned grid, unsigned block,
                                    unsigned shared, const Buffer* buffers, unsigned buffer_count, Traffic* traffic,
                                    Fault* fault) {
    Traffic unused;
    Profiler profiler(traffic ? *traffic : unused);
    Sanitizer sanitizer(buffers, buffer_count, traffic ? &profiler : nullptr, *fault);
    Loan worker;
    const Launch launch = {kernel, arguments, grid, block, shared};
    if (!worker->begin_launch(launch, &sanitizer, *fault) || !worker->run(0, grid)) return false;
    if (!sanitizer.check_outputs()) return false;
    if (!sanitizer.needs_trial) return true;

    const std::string stored = sanitizer.stores.contents();
    sanitizer.stores.undo();
    Sanitizer trial(buffers, buffer_count, nullptr, *fault, &sanitizer);
    const bool finished = worker->begin_launch(launch, &trial, *fault) && worker->run(0, grid);
    trial.poisoned.undo();
    *fault = sanitizer.first_race;
    return finished && trial.stores.contents() == stored;
}

// Whether kernels need, and can take, flags to get the CPU's wide vectors and fused multiply-add.
SIMT_ENTRY bool simt_has_avx2_and_fma() {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}

}  // namespace simt
