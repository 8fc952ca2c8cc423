// The FFN worker's merging policy: which waiting frames run next, or why none should yet. native.py reads this file.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { MAX_LINKS = 4096, MAX_LAYERS = 1024, MAX_FRAMES = 128, MAX_ROWS = 8192, COST_SIZES = 33 };

// One lane of one attention worker, as an FFN worker sees it. All zeros: a sender that was never heard.
typedef struct {
    double since;    // when the waiting frame came, or else when the last was answered
    double answered; // when the last was answered
    double pace;     // its own time for a layer: the shorter of its latest two
    double latest;   // the latest of those times
    double head;     // its own time before this shard's first layer, which may include the output head
    int32_t lane;
    int32_t layer; // of the waiting frame, or else of the expected one; counted from the shard's first
    int32_t rows;  // of its latest frame
    bool waiting;
} Sender;

// A batch's seconds, by the bit length of its rows. Zero: not measured.
typedef double Costs[COST_SIZES];

typedef enum { NOTHING_WAITS, GATHERING, CATCHING_UP, DECODE_FIRST, IN_STEP, HINDMOST, PREFILL, HELD_TOO_LONG } Reason;

typedef struct {
    double until; // without frames: decide again by then, or when a bell comes
    Reason reason;
    int32_t frames;
    int32_t senders[MAX_FRAMES];
} Decision;

// `computed` is the sender's own measure of its time since the previous layer's last reply.
EXPORT void afm_arrive(Sender *sender, int layer, int rows, double computed, double now);
EXPORT void afm_answer(Sender *sender, int layers, double now);
EXPORT void afm_observe(Costs costs, int rows, double seconds);
// A pure function of its arguments.
EXPORT void afm_decide(const Sender *senders, int count, int layers, const Costs costs, double now, Decision *out);
