#include "server/admin/monitor.h"

#include <math.h>
#include <stdlib.h>

static const double SURVEY_SECONDS = 0.1;

static void survey(struct monitor *monitor, const struct engine *engine)
{
    monitor->memory = memory_report_take(engine);
    residency_map(engine, monitor->map);
}

bool monitor_init(struct monitor *monitor, const struct engine *engine, sl_error *error)
{
    monitor->map_size = residency_map_size(engine);
    monitor->map = allocate(monitor->map_size, 1, error);
    if (monitor->map)
        survey(monitor, engine);
    return monitor->map != NULL;
}

void monitor_free(struct monitor *monitor)
{
    free(monitor->map);
}

void monitor_begin_step(struct monitor *monitor, const struct engine *engine)
{
    monitor->step = (struct pass_record){0};
    monitor->before = engine_meters(engine);
    monitor->prompt_rows_before = engine->scheduler.prompt_rows;
}

/* Each reply is told the times of the whole pass. */
void monitor_add_round(struct monitor *monitor, const sl_pass *pass)
{
    struct pass_record *step = &monitor->step;
    step->tokens += pass->tokens;
    step->rounds++;
    step->drafted += pass->rows - 1;
    step->accepted += pass->tokens - 1;
    step->draft_seconds = pass->draft_seconds;
    step->disk_seconds = pass->disk_wait_seconds;
    step->compute_seconds = pass->seconds - pass->disk_wait_seconds;
}

void monitor_end_step(struct monitor *monitor, const struct engine *engine)
{
    struct meters before = monitor->before, now = engine_meters(engine);
    uint64_t prompt_rows = engine->scheduler.prompt_rows - monitor->prompt_rows_before;
    struct pass_record step = monitor->step;
    step.seconds = now.seconds - before.seconds;
    if (prompt_rows) {
        double waited = now.waited - before.waited;
        step = (struct pass_record){prompt_rows, .seconds = step.seconds, .disk_seconds = waited,
                                    .compute_seconds = step.seconds - waited};
    }
    step.bytes_read = now.bytes_read - before.bytes_read;
    step.expert_uses = now.experts.uses - before.experts.uses;
    step.expert_hits = now.experts.hits - before.experts.hits;
    step.work = (sl_work){now.work.bytes - before.work.bytes,
                          now.work.integer_multiply_adds - before.work.integer_multiply_adds,
                          now.work.float_multiply_adds - before.work.float_multiply_adds,
                          now.work.link_bytes - before.work.link_bytes};
    struct pass_history *history = prompt_rows ? &monitor->prefill : &monitor->decode;
    if (step.tokens)
        history->latest[history->count++ % PASSES_KEPT] = step;
    if (!engine->scheduler.requests || now.seconds - monitor->surveyed_at >= SURVEY_SECONDS) {
        survey(monitor, engine);
        monitor->surveyed_at = now.seconds;
    }
}

static struct pass_record sum_of(const struct pass_history *history)
{
    struct pass_record sum = {0};
    for (const struct pass_record *pass = history->latest; pass < history->latest + PASSES_KEPT; pass++) {
        sum.tokens += pass->tokens;
        sum.rounds += pass->rounds;
        sum.drafted += pass->drafted;
        sum.accepted += pass->accepted;
        sum.seconds += pass->seconds;
        sum.draft_seconds += pass->draft_seconds;
        sum.disk_seconds += pass->disk_seconds;
        sum.compute_seconds += pass->compute_seconds;
        sum.bytes_read += pass->bytes_read;
        sum.expert_uses += pass->expert_uses;
        sum.expert_hits += pass->expert_hits;
        sum.work.memory_bytes += pass->work.memory_bytes;
        sum.work.integer_multiply_adds += pass->work.integer_multiply_adds;
        sum.work.float_multiply_adds += pass->work.float_multiply_adds;
        sum.work.link_bytes += pass->work.link_bytes;
    }
    return sum;
}

/* It leaves the object open. */
static void write_record(const struct pass_record *pass, struct json_writer *out)
{
    json_print(out,
               "{'tokens':%zu,'drafted':%zu,'accepted':%zu,'s':%g,'draft_s':%g,'disk_s':%g,'compute_s':%g",
               (size_t)pass->tokens, (size_t)pass->drafted, (size_t)pass->accepted, pass->seconds,
               pass->draft_seconds, pass->disk_seconds, pass->compute_seconds);
}

static void write_stage(const struct pass_history *history, const sl_ceilings *ceilings,
                        struct json_writer *out)
{
    static const char *const limits[] = {[SL_LIMIT_DISK] = "disk",
                                         [SL_LIMIT_MEMORY] = "memory",
                                         [SL_LIMIT_ARITHMETIC] = "arithmetic",
                                         [SL_LIMIT_LINK] = "link"};
    struct pass_record sum = sum_of(history);
    sl_result result = {
        .decode_seconds = sum.seconds, .decode_bytes_read = sum.bytes_read, .decode_work = sum.work};
    write_record(&sum, out);
    json_print(out, ",'bytes_read':%zu,'tokens_per_pass':%g,'expert_hit_rate':%g,'shares':{",
               (size_t)sum.bytes_read, sum.rounds ? (double)sum.tokens / (double)sum.rounds : NAN,
               (double)sum.expert_hits / (double)sum.expert_uses);
    for (sl_limit limit = SL_LIMIT_DISK; limit < COUNT_OF(limits); limit++) {
        json_next(out);
        json_print(out, "%s:%g", limits[limit],
                   ceilings ? sl_share(ceilings, &result, SL_STAGE_DECODE, limit) : NAN);
    }
    json_print(out, "},'passes':[");
    for (size_t i = saturating_sub(history->count, PASSES_KEPT); i < history->count; i++) {
        json_next(out);
        write_record(&history->latest[i % PASSES_KEPT], out);
        json_print(out, "}");
    }
    json_print(out, "]}");
}

void monitor_write_memory(struct memory_report memory, struct json_writer *out)
{
    json_print(out, "'memory':{'kept':%zu,'ring':%zu,'expert_cache':%zu,'kv':%zu,'other':%zu,'unused':%zu}",
               (size_t)memory.kept, (size_t)memory.ring, (size_t)memory.expert_cache, (size_t)memory.kv,
               (size_t)memory.other, (size_t)memory.unused);
}

void monitor_write(const struct monitor *monitor, const sl_ceilings *ceilings, struct json_writer *out)
{
    monitor_write_memory(monitor->memory, out);
    json_print(out, ",'map':%.*s,'prefill':", (int)monitor->map_size, monitor->map);
    write_stage(&monitor->prefill, ceilings, out);
    json_print(out, ",'decode':");
    write_stage(&monitor->decode, ceilings, out);
}

uint64_t monitor_text_bytes(const struct monitor *monitor)
{
    enum { RECORD_BYTES = 192 };
    return monitor->map_size + 2 * (PASSES_KEPT + 4) * RECORD_BYTES;
}
