#include "cli/commands/bench_report.h"

#include "base/json/write.h"
#include "base/ledger.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/utsname.h>

enum { BENCH_VERSION = 1 };

/* Text that needs no escaping in JSON or in a Markdown table. */
struct label {
    char text[128];
};

static struct label make_label(const char *text, size_t length)
{
    struct label label = {0};
    for (size_t i = 0; i < length && i + 1 < sizeof label.text; i++)
        label.text[i] =
            (char)(isalnum((unsigned char)text[i]) || strchr(" ._:+-@()", text[i]) ? text[i] : '?');
    return label;
}

static struct label model_label(const char *name)
{
    size_t end = strlen(name);
    while (end && name[end - 1] == '/')
        end--;
    size_t start = end;
    while (start && name[start - 1] != '/')
        start--;
    return make_label(name + start, end - start);
}

static struct label cpu_label(void)
{
    struct utsname system;
    const char *machine = uname(&system) == 0 ? system.machine : "unknown";
    struct label label = make_label(machine, strlen(machine));
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return label;
    char line[256], name[sizeof line];
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "model name : %255[^\n]", name) == 1) {
            label = make_label(name, strlen(name));
            break;
        }
    }
    fclose(file);
    return label;
}

static void print_machine(const struct bench_report *report)
{
    const sl_ceilings *ceilings = report->ceilings;
    printf("## Sluice %s on %s\n\n", sl_version(), cpu_label().text);
    printf("Threads: %" PRIu32 ". Kernels: %s. I/O: %s. Budget: %s.", ceilings->threads, ceilings->kernels,
           ceilings->io, size_format(ceilings->budget).text);
    if (report->read_limit)
        printf(" Read limit: %s a second.", size_format(report->read_limit).text);
    puts("\n\n| Ceiling | Rate | Measured by |\n| --- | ---: | --- |");
    printf("| Disk | %.2f GB/s | Reading %s |\n", ceilings->disk / 1e9,
           report->model ? "the model's file" : "a temporary file");
    if (ceilings->link > 0)
        printf("| Link | %.1f GB/s | Sending to the GPU from pinned memory |\n", ceilings->link / 1e9);
    printf("| Memory | %.1f GB/s | Reading %s with all threads |\n", ceilings->memory / 1e9,
           size_format(ceilings->memory_span).text);
    const char *kernel = "The best of Sluice's kernels, on data in the cache";
    printf("| Integer multiply-adds | %.1f G/s | %s |\n", ceilings->integer_multiply_adds / 1e9, kernel);
    printf("| Float multiply-adds | %.1f G/s | %s |\n", ceilings->float_multiply_adds / 1e9, kernel);
}

static void print_stage(const struct bench_run *run, const sl_ceilings *ceilings, sl_stage which)
{
    const sl_result *result = &run->metrics.result;
    struct stage stage = metrics_stage(result, ceilings, which);
    if (!stage.tokens || !stage.limit)
        return;
    printf("| %s | %s | %zu | %.2f | %s | %.2f | ", run->name, stage.name, stage.tokens,
           (double)stage.tokens / stage.seconds, size_format(stage.bytes_read / stage.tokens).text,
           (double)stage.bytes_read / stage.seconds / 1e9);
    if (which == SL_STAGE_DECODE && result->expert_uses)
        printf("%.1f%% ", 100 * (double)result->expert_hits / (double)result->expert_uses);
    printf("| %s | %.0f%% |\n", stage.limit, 100 * stage.share);
}

static double decode_rate(const sl_result *result)
{
    struct stage stage = metrics_stage(result, NULL, SL_STAGE_DECODE);
    return stage.tokens ? (double)stage.tokens / stage.seconds : NAN;
}

static double speedup(const struct bench_run *run)
{
    return decode_rate(&run->metrics.result) / decode_rate(&run->plain.result);
}

static void print_speculation(const struct bench_report *report)
{
    uint32_t top_k = report->runs->metrics.result.accept_top_k;
    if (top_k > 1)
        printf("\n**Lossy:** drafts were accepted from the model's top %" PRIu32 ".\n", top_k);
    const char *heading = "\n| Speculation on | Tokens a pass | Plain tok/s | Speed-up | Output |\n| --- | "
                          "---: | ---: | ---: | --- |\n";
    for (const struct bench_run *run = report->runs; run < report->runs + report->run_count; run++) {
        if (!isfinite(speedup(run)))
            continue;
        printf("%s| %s | %.2f | %.2f | %.2fx | %s |\n", heading, run->name,
               metrics_tokens_per_pass(&run->metrics.result), decode_rate(&run->plain.result), speedup(run),
               run->identical ? "identical"
               : top_k > 1    ? "lossy"
                              : "DIFFERENT");
        heading = "";
    }
}

void bench_report_markdown(const struct bench_report *report)
{
    print_machine(report);
    if (!report->run_count)
        return;
    printf("\n### %s\n\n", model_label(report->model).text);
    puts(
        "| Prompt | Stage | Tokens | tok/s | Read a token | Disk GB/s | Expert hits | Limit | Share of it |\n"
        "| --- | --- | ---: | ---: | ---: | ---: | ---: | --- | ---: |");
    for (size_t i = 0; i < report->run_count; i++) {
        print_stage(&report->runs[i], report->ceilings, SL_STAGE_PREFILL);
        print_stage(&report->runs[i], report->ceilings, SL_STAGE_DECODE);
    }
    print_speculation(report);
    printf("\nPeak memory: %s. %s\n",
           size_format(report->runs[report->run_count - 1].metrics.result.peak_rss).text,
           report->warm ? "Each prompt ran once before it was timed."
                        : "The first prompt started with no weights in memory.");
}

void bench_report_json(const struct bench_report *report)
{
    const sl_ceilings *ceilings = report->ceilings;
    struct json_writer *json = &(struct json_writer){.stream = stdout};
    json_print(json, "{'version': %zu", (size_t)BENCH_VERSION);
    json_field_text(json, "sluice", sl_version());
    json_field_text(json, "cpu", cpu_label().text);
    json_field_text(json, "model", report->model ? model_label(report->model).text : NULL);
    json_field_count(json, "threads", ceilings->threads);
    json_field_text(json, "kernels", ceilings->kernels);
    json_field_text(json, "io", ceilings->io);
    json_field_count(json, "budget_bytes", ceilings->budget);
    metrics_write_ceilings(json, ceilings);
    json_field_count(json, "memory_span_bytes", ceilings->memory_span);
    json_print(json, ", 'runs': [");
    for (size_t i = 0; i < report->run_count; i++) {
        const struct bench_run *run = &report->runs[i];
        json_next(json);
        json_print(json, "{'name': %s", run->name);
        metrics_write_fields(json, &run->metrics, ceilings);
        json_field_number(json, "plain_decode_tok_s", decode_rate(&run->plain.result));
        json_field_number(json, "speedup", speedup(run));
        if (run->plain.result.count)
            json_field_bool(json, "identical", run->identical);
        else
            json_field_text(json, "identical", NULL);
        json_print(json, "}");
    }
    json_print(json, "]}\n");
}
