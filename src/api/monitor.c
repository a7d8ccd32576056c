#include "api/monitor.h"

#include "api/session.h"
#include "base/names.h"
#include "base/os/os.h"
#include "engine/engine.h"

#include <math.h>
#include <stdlib.h>

enum { PASSES_KEPT = 96 };

static const double MEMORY_SECONDS = 0.1; /* the least between two looks at a busy engine's memory */

struct pass_history {
    struct pass_record latest[PASSES_KEPT]; /* a ring */
    size_t count;                           /* of all time */
};

/* The parts add up to the budget, or on a GPU to its budget. */
struct memory_report {
    size_t kept, ring, expert_cache, kv, other, unused;
};

struct monitor {
    const struct engine *engine;
    struct pass_history prefill, decode; /* a pass that does both counts as prefill */
    double memory_read_at;
    struct memory_report memory;

    /* A letter for each expert, layer after layer, or in a dense model for each slab, in the order of a pass.
     * A capital is in the device's memory. From 'a' to 'i' an expert is chosen ever more often, and 'j' is
     * one that the latest row chose. */
    size_t map_size;
    char map[];
};

/* What the engine holds */

/* The latest row alone gives a recency of one half. The root spreads out the many rarely chosen experts. */
static int heat_of(const struct cache_entry *entry)
{
    enum { HOTTEST = 'i' - 'a', JUST_CHOSEN };
    return entry->recency > 0.5F - 1e-6F ? JUST_CHOSEN : (int)lrintf(HOTTEST * sqrtf(entry->frequency));
}

static void draw_map(const struct weight_index *weights, struct store_view view, char *map)
{
    for (uint32_t i = 0; i < weights->experts.count; i++)
        map[i] = (char)((expert_cache_has(view.cache, i) ? 'A' : 'a') + heat_of(&view.cache->entries[i]));
    if (weights->experts.count)
        return;
    memset(map, 'a', weights->slabs.count);
    for (uint32_t rank = 0, state = 0; rank < view.residency.kept_slabs; rank++)
        map[weight_index_keep_order(weights, &state)] = 'A';
}

static void read_memory(struct monitor *monitor)
{
    const struct engine *engine = monitor->engine;
    const struct ledger *ledger = engine->device->ledger;
    struct store_view view = store_view(engine->model->store);
    struct memory_report m = {.kept = view.residency.kept,
                              .ring = view.residency.ring,
                              .expert_cache = view.residency.cache,
                              .kv = engine->model->kv.resident_bytes,
                              .unused = ledger_room(ledger) + ledger->withheld};
    m.other = saturating_sub(ledger->budget, m.kept + m.ring + m.expert_cache + m.kv + m.unused);
    monitor->memory = m;
    monitor->memory_read_at = os_seconds();
    draw_map(&engine->planner.layout->weight_index, view, monitor->map);
}

struct monitor *monitor_open(const sl_session *session, sl_error *error)
{
    const struct weight_index *weights = &session->engine->planner.layout->weight_index;
    size_t map_size = weights->experts.count ? weights->experts.count : weights->slabs.count;
    struct monitor *monitor = allocate(1, sizeof *monitor + map_size, error);
    if (!monitor)
        return NULL;
    monitor->engine = session->engine;
    monitor->map_size = map_size;
    read_memory(monitor);
    return monitor;
}

void monitor_close(struct monitor *monitor)
{
    free(monitor);
}

void monitor_update(struct monitor *monitor, struct engine_counts *counts)
{
    const struct engine *engine = monitor->engine;
    const struct pass_record *pass = &engine->pass;
    struct pass_history *history = pass->prompt_tokens ? &monitor->prefill : &monitor->decode;
    if (pass->prompt_tokens || pass->replies) {
        history->latest[history->count++ % PASSES_KEPT] = *pass;
        counts->passes++;
    }
    counts->bytes_read += pass->bytes_read;
    counts->running = engine_running(engine);
    counts->kv_bytes = engine->model->kv.resident_bytes;
    counts->withheld_bytes = engine->ledger.withheld;
    if (!engine->scheduler.requests || os_seconds() - monitor->memory_read_at >= MEMORY_SECONDS)
        read_memory(monitor);
}

/* Writing JSON */

static struct pass_record sum_of(const struct pass_history *history)
{
    struct pass_record sum = {0};
    for (const struct pass_record *pass = history->latest; pass < history->latest + PASSES_KEPT; pass++) {
        sum.prompt_tokens += pass->prompt_tokens;
        sum.replies += pass->replies;
        sum.drafted += pass->drafted;
        sum.accepted += pass->accepted;
        sum.seconds += pass->seconds;
        sum.draft_seconds += pass->draft_seconds;
        sum.forward_seconds += pass->forward_seconds;
        sum.wait_seconds += pass->wait_seconds;
        sum.bytes_read += pass->bytes_read;
        sum.expert_uses += pass->expert_uses;
        sum.expert_hits += pass->expert_hits;
        work_add(&sum.work, pass->work);
    }
    return sum;
}

/* The caller closes the object. */
static void open_record(const struct pass_record *pass, struct json_writer *out)
{
    uint64_t tokens = pass->prompt_tokens ? pass->prompt_tokens : pass->replies + pass->accepted;
    json_print(out,
               "{'tokens':%zu,'drafted':%zu,'accepted':%zu,'s':%g,'draft_s':%g,'disk_s':%g,'compute_s':%g",
               (size_t)tokens, (size_t)pass->drafted, (size_t)pass->accepted, pass->seconds,
               pass->prompt_tokens ? 0 : pass->draft_seconds, pass->wait_seconds,
               pass->forward_seconds - pass->wait_seconds);
}

static void write_history(const struct pass_history *history, const sl_ceilings *ceilings,
                          struct json_writer *out)
{
    struct pass_record sum = sum_of(history);
    sl_result result = {
        .decode_seconds = sum.seconds, .decode_bytes_read = sum.bytes_read, .decode_work = sum.work};
    open_record(&sum, out);
    json_field_count(out, "bytes_read", sum.bytes_read);
    json_field_number(out, "tokens_per_pass",
                      sum.prompt_tokens ? NAN : (double)(sum.replies + sum.accepted) / (double)sum.replies);
    json_field_number(out, "expert_hit_rate", (double)sum.expert_hits / (double)sum.expert_uses);
    json_print(out, ",'shares':{");
    for (sl_limit limit = SL_LIMIT_DISK; limit < COUNT_OF(limit_names); limit++)
        json_field_number(out, limit_names[limit],
                          ceilings ? sl_share(ceilings, &result, SL_STAGE_DECODE, limit) : NAN);
    json_print(out, "},'passes':[");
    for (size_t i = saturating_sub(history->count, PASSES_KEPT); i < history->count; i++) {
        json_next(out);
        open_record(&history->latest[i % PASSES_KEPT], out);
        json_print(out, "}");
    }
    json_print(out, "]}");
}

static const char *drafter_mode(const struct planner *planner)
{
    if (planner->head)
        return head_summary(planner->head).mode;
    if (planner->draft_model)
        return "draft";
    return planner->spec.lookup ? "lookup" : NULL;
}

void monitor_write(const struct monitor *monitor, const sl_ceilings *ceilings, struct json_writer *out)
{
    const struct planner *planner = &monitor->engine->planner;
    const struct model_config *config = &planner->layout->config;
    const struct memory_report *m = &monitor->memory;
    json_next(out);
    json_print(out, "'family':%s,'experts':%zu,'active_experts':%zu,'drafter':%s,'device':%s,",
               config->family, (size_t)config->moe.experts, (size_t)config->moe.active_experts,
               json_nullable(drafter_mode(planner)), planner->gpu ? "cuda" : "cpu");
    json_print(out, "'memory':{'kept':%zu,'ring':%zu,'expert_cache':%zu,'kv':%zu,'other':%zu,'unused':%zu}",
               m->kept, m->ring, m->expert_cache, m->kv, m->other, m->unused);
    json_print(out, ",'map':%.*s,'prefill':", (int)monitor->map_size, monitor->map);
    write_history(&monitor->prefill, ceilings, out);
    json_print(out, ",'decode':");
    write_history(&monitor->decode, ceilings, out);
}

uint64_t monitor_text_bytes(const struct monitor *monitor)
{
    enum { RECORD_BYTES = 192 };
    return monitor->map_size + 2 * (PASSES_KEPT + 4) * RECORD_BYTES;
}
