// A pass over a layer's weights costs about the same for one frame as for many, so senders should move through the
// layers together. Holds depend on the senders' own times, which include no wait at any shard. So holds at several
// shards can neither feed each other nor deadlock.
#include "merging.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

#define MAX_HOLD_SECONDS 0.1
enum { ALWAYS_DECODE_ROWS = 32, ALWAYS_PREFILL_ROWS = 1024 };

typedef enum { SILENT, DECODE, BULK, STEERED } Kind; // the last: decode, in a cohort that has to wait

// What one decision looks at.
typedef struct {
    const Sender *senders;
    const double *costs;
    int count, layers;
    double now, pass; // the latter: a batch of one lane's decode frames
    uint8_t kinds[MAX_LINKS];
} View;

static int bit_length(int rows) { return rows > 0 ? 32 - __builtin_clz((unsigned)rows) : 0; }

void afm_observe(Costs costs, int rows, double seconds) {
    // Quick to fall and slow to rise, since outliers are all slow: a first compilation, a lost time slice.
    int size = bit_length(rows);
    double known = costs[size] > 0 ? costs[size] : seconds;
    costs[size] = known + (seconds - known) * (seconds < known ? 0.5 : 0.1);
    for (int smaller = 0; smaller < size; smaller++) costs[smaller] = fmin(costs[smaller], costs[size]);
}

// A size that was never measured is taken to be all arithmetic. Unlike sizes then run apart, and so get measured.
static double cost_of(const double *costs, int rows) {
    int size = bit_length(MIN(rows, MAX_ROWS));
    for (int gap = 0; gap < COST_SIZES; gap++) {
        if (size + gap < COST_SIZES && costs[size + gap] > 0) return ldexp(costs[size + gap], -gap);
        if (size >= gap && costs[size - gap] > 0) return ldexp(costs[size - gap], gap);
    }
    return 0;
}

void afm_arrive(Sender *sender, int layer, int rows, double computed, double now) {
    computed = fmin(fmax(computed, 0), MAX_HOLD_SECONDS); // a peer's word
    if (layer) {
        sender->pace = sender->latest > 0 ? fmin(sender->latest, computed) : computed;
        sender->latest = computed;
    } else {
        sender->head = fmin(computed, 2 * fmax(sender->head, sender->pace)); // a leap may be idleness
    }
    sender->layer = layer, sender->rows = MAX(rows, 1), sender->since = now, sender->waiting = true;
}

void afm_answer(Sender *sender, int layers, double now) {
    sender->layer = (sender->layer + 1) % layers;
    sender->since = sender->answered = now, sender->waiting = false;
}

// Moving together is at the slower one's pace. That pays only if the gap is about a pass over the weights.
static bool keep_pace(const View *view, const Sender *one, const Sender *other) {
    return fabs(one->pace - other->pace) <= view->pass + MIN(one->pace, other->pace) / 2;
}

// When `peer` stops counting on a sender's next frame. One that is on another pipeline stage is soon given up.
static double due(const View *view, const Sender *sender, const Sender *peer) {
    double away = fmax(sender->pace, sender->layer ? 0 : fmin(sender->head, peer->head));
    return sender->since + fmin(2 * away + view->pass, MAX_HOLD_SECONDS);
}

static bool is_costly(const View *view, int rows) {
    return rows >= ALWAYS_PREFILL_ROWS || cost_of(view->costs, rows) > 1.5 * view->pass;
}

// Tells bulk frames, such as a prefill's, from the others, whose batch they would lengthen by half or more.
static void classify(View *view) {
    const Sender *senders = view->senders;
    int count = view->count, heard = 0, sizes = 0, largest = 0, lanes = 1, crowd = 0;
    for (int i = 0; i < count; i++) {
        bool heard_lately = senders[i].waiting || (senders[i].rows && view->now - senders[i].since < MAX_HOLD_SECONDS);
        if ((view->kinds[i] = heard_lately ? DECODE : SILENT) == SILENT) continue;
        heard++, sizes += bit_length(senders[i].rows), crowd += senders[i].rows;
        largest = MAX(largest, senders[i].rows), lanes = MAX(lanes, senders[i].lane + 1);
    }
    int twice_mean = 2 << sizes / MAX(heard, 1); // geometric, and rounded up to a power of two
    int usual = MIN(MAX(twice_mean, ALWAYS_DECODE_ROWS), ALWAYS_PREFILL_ROWS - 1);
    for (int i = 0; largest > usual && i < count; i++)
        if (view->kinds[i] && senders[i].rows > usual) crowd -= senders[i].rows;
    view->pass = cost_of(view->costs, (crowd + lanes - 1) / lanes);
    for (int i = 0; largest > usual && i < count; i++)
        if (view->kinds[i] && senders[i].rows > usual && is_costly(view, senders[i].rows)) view->kinds[i] = BULK;
}

static int oldest_waiting(const View *view, Kind kind) {
    const Sender *senders = view->senders;
    int oldest = -1;
    for (int i = 0; i < view->count; i++)
        if (view->kinds[i] == kind && senders[i].waiting && (oldest < 0 || senders[i].since < senders[oldest].since))
            oldest = i;
    return oldest;
}

// The batch of `first` and the frames of its kind that wait at its layer, in an order that does not depend on `first`.
static void run(const View *view, int first, Reason reason, Decision *out) {
    const Sender *leader = &view->senders[first];
    int rows = leader->rows, frames = 0;
    for (int i = 0; i < view->count; i++) {
        const Sender *sender = &view->senders[i];
        bool alike = sender->waiting && sender->lane == leader->lane && sender->layer == leader->layer &&
                     (view->kinds[i] == BULK) == (view->kinds[first] == BULK);
        bool fits = rows + sender->rows <= MAX_ROWS && frames + (i < first) < MAX_FRAMES;
        if (i != first && !(alike && fits)) continue;
        out->senders[frames++] = i;
        if (i != first) rows += sender->rows;
    }
    out->reason = reason, out->frames = frames;
}

static void hold(double until, Reason reason, Decision *out) {
    if (until < out->until) out->until = until, out->reason = reason;
}

// Layers form a circle, so "behind" is a choice: take the one by which those ahead lose the fewest layers in all.
// A crowd then waits for a sender that is just behind it, and any other waits for the crowd to come round.
static int hindmost_layer(const View *view, const int *cohort, int size, const Sender *seed) {
    int senders_at[MAX_LAYERS], total = 0, best = -1, least = 0, before = 0;
    memset(senders_at, 0, (size_t)view->layers * sizeof *senders_at);
    for (int member = 0; member < size; member++) {
        const Sender *sender = &view->senders[cohort[member]];
        if (sender->waiting || view->now < due(view, sender, seed)) senders_at[sender->layer]++, total++;
    }
    for (int layer = 0; before < total; before += senders_at[layer++]) {
        int leads = before * view->layers - layer * total; // but for a constant
        if (senders_at[layer] && (best < 0 || leads < least)) best = layer, least = leads;
    }
    return best;
}

// Decides for the cohort of `oldest`: senders of its kind and lane, since one worker's lanes must stay apart to
// overlap. Bulk frames never wait for each other, but the hindmost go first, so they merge when they have to queue.
static void steer(View *view, int oldest, Decision *out) {
    const Sender *senders = view->senders, *seed = &senders[oldest];
    double limit = seed->since + MAX_HOLD_SECONDS;
    if (view->now >= limit) return run(view, oldest, HELD_TOO_LONG, out);

    int cohort[MAX_LINKS], size = 0, kind = view->kinds[oldest];
    bool in_step = true;
    for (int i = 0; i < view->count; i++) {
        if (view->kinds[i] != kind || senders[i].lane != seed->lane) continue;
        if (kind == BULK ? !senders[i].waiting : !keep_pace(view, seed, &senders[i])) continue;
        cohort[size++] = i, in_step &= senders[i].waiting && senders[i].layer == seed->layer;
    }
    if (in_step) return run(view, oldest, kind == BULK ? PREFILL : IN_STEP, out);

    int layer = hindmost_layer(view, cohort, size, seed), first = -1, frames = 0, rows = 0;
    double newest = 0, awaited = 0;
    for (int member = 0; member < size; member++) {
        const Sender *sender = &senders[cohort[member]];
        if (kind == DECODE) view->kinds[cohort[member]] = STEERED;
        if (sender->layer != layer) continue;
        if (sender->waiting) {
            first = first < 0 || sender->since < senders[first].since ? cohort[member] : first;
            newest = fmax(newest, sender->since), frames++, rows += sender->rows;
        } else {
            awaited = fmax(awaited, due(view, sender, seed));
        }
    }
    if (first < 0) return hold(fmin(awaited, limit), CATCHING_UP, out);
    // Whatever held these frames up at another shard may have held up those that are overdue, too.
    double until = awaited > 0 ? fmin(fmax(awaited, newest + view->pass), limit) : 0;
    bool full = frames >= MAX_FRAMES || rows + senders[first].rows > MAX_ROWS;
    if (view->now < until && !full) return hold(until, GATHERING, out);
    run(view, first, kind == BULK ? PREFILL : HINDMOST, out);
}

// When a bulk frame may fill a gap between the others' passes, and when it goes first. So each kind has half the time.
static void turns_of_bulk(const View *view, const Sender *oldest, double *fills, double *leads) {
    double cost = cost_of(view->costs, oldest->rows), ended = oldest->since - oldest->latest; // the same at all shards
    for (int i = 0; i < view->count; i++)
        if (view->kinds[i] == BULK) ended = fmax(ended, view->senders[i].answered);
    *leads = fmin(fmax(ended, oldest->since) + cost, oldest->since + MAX_HOLD_SECONDS), *fills = 0;
    for (int i = 0; i < view->count; i++) {
        const Sender *other = &view->senders[i]; // its attention hides some of the cost; other shards can make it late
        if (view->kinds[i] == DECODE && !other->waiting)
            *fills = fmax(*fills, cost + fmin(ended - 2 * other->pace, due(view, other, other)));
    }
}

void afm_decide(const Sender *senders, int count, int layers, const Costs costs, double now, Decision *out) {
    View view; // `kinds` is too large to clear for each decision
    view.senders = senders, view.costs = costs, view.count = count, view.layers = layers, view.now = now;
    out->until = INFINITY, out->reason = NOTHING_WAITS, out->frames = 0;
    classify(&view);
    int bulk = oldest_waiting(&view, BULK), seed = oldest_waiting(&view, DECODE);
    double fills = INFINITY, leads = INFINITY;
    if (bulk >= 0) turns_of_bulk(&view, &senders[bulk], &fills, &leads);
    bool overdue = seed >= 0 && now >= senders[seed].since + MAX_HOLD_SECONDS;
    if (bulk >= 0 && now >= leads && !(overdue && senders[seed].since < senders[bulk].since))
        return steer(&view, bulk, out);
    for (; seed >= 0; seed = out->frames ? -1 : oldest_waiting(&view, DECODE)) steer(&view, seed, out);
    if (!out->frames && bulk >= 0 && now >= fills) steer(&view, bulk, out);
    if (!out->frames) hold(fmin(fills, leads), DECODE_FIRST, out);
}
