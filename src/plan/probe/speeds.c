#include "base/observer.h"
#include "base/os/os.h"
#include "plan/probe/speeds_rig.h"
#include "store/io/reader.h"
#include "store/weight_index.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum { COLUMNS = 2048, ROW_STEP = 32, MANY_INPUTS = 64, OUTPUT_FLOATS = 1 << 18 };
enum { HEAD_SIZE = 128, FEW_QUERIES = 4, MANY_QUERIES = 48, KV_HEADS = 8, PAGE_LIMIT = 256 };
enum { POOL_LIMIT = 512 * MIB, LANDING_LIMIT = 32 * MIB, PATTERN_BYTES = 64 * KIB };

/* About as long as one of a layer's operations. */
static const double TRIAL_SECONDS = 4e-4;

/* In less, one interruption would look like a busy machine. */
static const double TELLING_SECONDS = 1;

/* A brief measurement takes a smaller pool, since filling it would use up the time. */
static const double POOL_BYTES_A_SECOND = 256.0 * MIB;

/* The rig */

static buffer *take(struct rig *rig, uint64_t bytes)
{
    if (rig->next + bytes > rig->pool_bytes)
        rig->next = 0;
    buffer *start = buffer_at(rig->pool, rig->next);
    rig->next += round_up(bytes, 64);
    return start;
}

/* Bare codes are grouped as in published checkpoints. */
static struct grouping usual_grouping(enum dtype type)
{
    return type == DTYPE_FP8       ? (struct grouping){SCALE_F32, 128, .columns = 128}
           : type == DTYPE_FP4     ? (struct grouping){SCALE_E8M0, 1, .columns = 32}
           : dtype_is_affine(type) ? (struct grouping){SCALE_BF16, 1, .columns = 64}
                                   : (struct grouping){0};
}

static void finish(struct device *device)
{
    device->wait(device, device->mark(device));
}

double rig_multiply(struct rig *rig, enum dtype type, uint32_t rows, uint32_t inputs)
{
    uint64_t most = MIN(rig->pool_bytes / 2 / dtype_bytes(type, COLUMNS), OUTPUT_FLOATS / inputs);
    rows = (uint32_t)MIN(rows, round_down(most, ROW_STEP));
    struct weights weights = {type, NULL, rows, COLUMNS, {.grouping = usual_grouping(type)}};
    weights.data = take(rig, weights_bytes(weights));
    weights.scales.steps = buffer_at(weights.data, weights_plane_bytes(weights, PLANE_VALUES));
    weights.scales.biases = buffer_at(weights.scales.steps, weights_plane_bytes(weights, PLANE_SCALES));
    struct operand input = {{rig->inputs, inputs, COLUMNS, COLUMNS}, .workspace = rig->workspace};
    rig->device->matmul(rig->device,
                        &(struct matmul){weights, &input, .output = {rig->outputs, inputs, rows, rows}}, 1);
    finish(rig->device);
    return (double)rows * COLUMNS;
}

/* One token attends to that many pages. Returns the columns of its keys. */
static double rig_attend(struct rig *rig, uint32_t bits, uint32_t pages, uint32_t queries)
{
    struct kv_shape kv = {KV_HEADS, HEAD_SIZE, .bits = bits};
    buffer *table[PAGE_LIMIT];
    pages = MIN(pages, PAGE_LIMIT);
    for (uint32_t i = 0; i < pages; i++)
        table[i] = take(rig, kv.heads * kv_head_bytes(kv));
    uint32_t last = pages * PAGE_TOKENS - 1, heads = kv.heads * queries;
    rig->device->attend(rig->device, &(struct attention){
                                         .kv = kv,
                                         .heads = heads,
                                         .scale = 1,
                                         .spans = &(struct attn_span){table, 0, 1, last, last, .fork = last},
                                         .span_count = 1,
                                         .queries = {rig->inputs, heads, HEAD_SIZE, HEAD_SIZE},
                                         .output = {rig->outputs, heads, HEAD_SIZE, HEAD_SIZE},
                                     });
    finish(rig->device);
    return (double)pages * PAGE_TOKENS * kv.heads * HEAD_SIZE;
}

/* Returns the seconds that a byte's first touch took. */
static double populate(struct device *device, buffer *memory, uint64_t bytes)
{
    double start = os_seconds();
    for (uint64_t done = 0; done < bytes;) {
        struct region regions[POPULATE_BATCH];
        uint32_t count = 0;
        for (; count < POPULATE_BATCH && done < bytes; done += EXTENT)
            regions[count++] = (struct region){buffer_at(memory, done), MIN(EXTENT, bytes - done)};
        device->populate(device, regions, count);
    }
    return (os_seconds() - start) / (double)bytes;
}

/* Codes vary as real ones do, and wherever a type has a float it is an ordinary one, and no slow subnormal.
 */
static void fill_pool(uint8_t *pool, uint64_t bytes)
{
    for (uint64_t i = 0; i < PATTERN_BYTES; i++)
        pool[i] = (uint8_t)((i * i * 0x9e3779b97f4a7c15 >> 56 & 0x9f) | 0x20);
    for (uint64_t done = PATTERN_BYTES; done < bytes; done += PATTERN_BYTES)
        memcpy(pool + done, pool, PATTERN_BYTES);
}

/* Trials */

struct trial {
    enum dtype type;  /* of a product */
    uint32_t kv_bits; /* of attention; zero for a product */
    uint32_t rows;    /* inputs, or queries to a key */
    uint32_t steps;   /* its size */
    bool grown;
    struct tally tally;
};

/* Two trials of one thing, with few rows and with many. */
struct pair {
    struct cost *cost;
    struct trial few, many;
};

/* It doubles until it takes long enough, or the rig holds no more. Only the last size counts. */
static void run_trial(struct rig *rig, struct trial *trial)
{
    if (!trial->grown)
        trial->steps = trial->steps ? 2 * trial->steps : 1;
    double start = os_seconds();
    double amount = trial->kv_bits ? rig_attend(rig, trial->kv_bits, trial->steps, trial->rows)
                                   : rig_multiply(rig, trial->type, trial->steps * ROW_STEP, trial->rows);
    double seconds = os_seconds() - start;
    if (trial->grown) {
        tally_add(&trial->tally, amount, seconds);
        return;
    }
    /* Twice over, since one may have been held up. */
    double enough = TRIAL_SECONDS * (trial->rows > FEW_QUERIES ? 4 : 1);
    trial->grown = amount == trial->tally.amount || (seconds > enough && trial->tally.seconds > enough / 2);
    trial->tally = (struct tally){amount, seconds};
}

static struct cost line_through(const struct pair *pair)
{
    double few = 1 / tally_rate(pair->few.tally), many = 1 / tally_rate(pair->many.tally);
    double a_row = fmin(fmax(many - few, 0) / (pair->many.rows - pair->few.rows), few / pair->few.rows);
    return (struct cost){few - a_row * pair->few.rows, a_row};
}

static size_t list_pairs(const struct speeds_order *order, struct sl_speeds *out, struct pair *pairs)
{
    size_t count = 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        if (order->types[type])
            pairs[count++] =
                (struct pair){&out->products[type], {type, .rows = 1}, {type, .rows = MANY_INPUTS}};
    for (uint32_t bits = 4; bits <= 16; bits *= 2)
        if (order->kv_widths[kv_width_index(bits)])
            pairs[count++] = (struct pair){&out->attention[kv_width_index(bits)],
                                           {.kv_bits = bits, .rows = FEW_QUERIES},
                                           {.kv_bits = bits, .rows = MANY_QUERIES}};
    return count;
}

/* Decoding matters most, so the trials of few rows run more often. `cpu` gets the CPU time that they had. */
static void run_pairs(struct rig *rig, struct pair *pairs, size_t count, double seconds, struct tally *cpu)
{
    enum { FEW_A_ROUND = 8 };
    clock_t used = clock();
    double start = os_seconds();
    do {
        for (struct pair *pair = pairs; pair < pairs + count; pair++) {
            for (int i = 0; i < FEW_A_ROUND; i++)
                run_trial(rig, &pair->few);
            do
                run_trial(rig, &pair->many);
            while (!pair->many.grown);
        }
    } while (os_seconds() < start + seconds);
    tally_add(cpu, (double)(clock() - used) / CLOCKS_PER_SEC, os_seconds() - start);
}

/* The least of several, since they are too short for a mean to survive one interruption. */
static double time_meeting(struct rig *rig)
{
    enum { TRIALS = 16 };
    double least = INFINITY;
    for (int i = 0; i < TRIALS; i++) {
        double start = os_seconds();
        rig->next = 0;
        rig_multiply(rig, DTYPE_Q4_K, 2 * ROW_STEP * rig->order->options->threads, 1);
        least = fmin(least, os_seconds() - start);
    }
    return least;
}

/* The disk has its turn in the middle, so that the kernels' mean covers the whole time. */
static bool run_all(struct rig *rig, struct sl_speeds *out, sl_error *error)
{
    enum { STEPS = 3 };
    const struct speeds_order *order = rig->order;
    struct pair pairs[DTYPE_LIMIT + KV_WIDTHS];
    size_t count = list_pairs(order, out, pairs);
    struct tally cpu = {0};
    for (unsigned step = 0; step < STEPS; step++) {
        if (!observer_progress(order->options->observer, (sl_progress){SL_STAGE_MEASURE, NULL, step, STEPS},
                               error))
            return false;
        if (step != 1)
            run_pairs(rig, pairs, count, order->seconds / 5, &cpu);
        else if (order->file && !speeds_measure_disk(rig, order->seconds * 3 / 5, &out->disk, error))
            return false;
    }
    for (size_t i = 0; i < count; i++)
        *pairs[i].cost = line_through(&pairs[i]);
    out->meeting = time_meeting(rig);
    if (order->seconds >= TELLING_SECONDS)
        out->crowding = fmax(1 - tally_rate(cpu) / order->options->threads, 0);
    return true;
}

static bool measure_on(struct device *device, const struct speeds_order *order, uint64_t room,
                       struct sl_speeds *out, sl_error *error)
{
    enum { FILLER = 0x3c }; /* four of them are a float of about 0.01 */
    const uint64_t inputs = sizeof(float) * MANY_INPUTS * COLUMNS, outputs = sizeof(float) * OUTPUT_FLOATS;
    const uint64_t scratch = round_up(inputs + outputs + MANY_INPUTS * operand_bytes(COLUMNS), EXTENT);
    uint64_t wanted = (uint64_t)fmin(order->seconds * POOL_BYTES_A_SECOND, POOL_LIMIT);
    uint64_t shared = round_down(MIN(MAX(wanted, 2 * EXTENT), room - scratch), EXTENT);
    struct rig rig = {order, device, .landing_bytes = MIN(round_up(shared / 4, EXTENT), LANDING_LIMIT)};
    rig.pool_bytes = shared - rig.landing_bytes;
    rig.inputs = device->allocate(device, scratch + shared, error);
    if (!rig.inputs)
        return false;
    rig.outputs = buffer_at(rig.inputs, inputs);
    rig.workspace = buffer_at(rig.outputs, outputs);
    rig.landing = buffer_at(rig.inputs, scratch);
    rig.pool = buffer_at(rig.landing, rig.landing_bytes);

    out->fresh_byte = populate(device, rig.inputs, scratch + shared);
    memset(cpu_memory(rig.inputs), FILLER, inputs);
    fill_pool(cpu_memory(rig.pool), rig.pool_bytes);
    bool ok = run_all(&rig, out, error);
    device->release(device, rig.inputs, scratch + shared);
    return ok;
}

bool speeds_measure(const struct speeds_order *order, struct sl_speeds *out, sl_error *error)
{
    const sl_engine_options *options = order->options;
    uint64_t threads = cpu_bytes(options->threads);
    /* The least is for the trials, however many threads there are. */
    uint64_t room = MAX(saturating_sub(order->memory, threads), SPEEDS_LEAST_MEMORY) - READER_BYTES;
    struct ledger ledger = {.budget = threads + ledger_cost(room)};
    struct device *device = cpu_open(options->kernels, options->threads, &ledger, error);
    if (!device)
        return false;
    bool ok = measure_on(device, order, room, out, error);
    device->close(device);
    return ok;
}
