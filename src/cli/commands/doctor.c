#include "base/json/write.h"
#include "cli/args/command.h"
#include "cli/term/console.h"
#include "sluice_discovery.h"

enum { DOCTOR_VERSION = 1, TOPIC_WIDTH = 12 };

static const double SECONDS = 3, QUICK_SECONDS = 0.1;

struct doctor_report {
    struct console *console;
    struct json_writer json;
    size_t findings, to_change;
};

static void print_line(void *context, const sl_finding *finding)
{
    struct doctor_report *report = context;
    console_clear_bar(report->console);
    printf("%-7s%-*s", finding->advice ? "CHANGE" : "ok", TOPIC_WIDTH, finding->topic);
    console_print_padded(stdout, finding->summary, 0);
    if (finding->advice) {
        printf("\n%-7s%*s", "", TOPIC_WIDTH, "-> ");
        console_print_padded(stdout, finding->advice, 0);
        report->to_change++;
    }
    putchar('\n');
}

/* The JSON object opens with the first finding, so that a failure prints none of it. */
static void print_item(void *context, const sl_finding *finding)
{
    struct doctor_report *report = context;
    console_clear_bar(report->console);
    struct json_writer *json = &report->json;
    if (!report->findings)
        json_print(json, "{'version': %zu, 'sluice': %s, 'checks': [", (size_t)DOCTOR_VERSION, sl_version());
    report->findings++;
    json_next(json);
    json_print(json, "{'name': %s", finding->topic);
    json_field_bool(json, "ok", !finding->advice);
    json_field_text(json, "summary", finding->summary);
    json_field_text(json, "advice", finding->advice);
    json_field_number(json, "figure", finding->figure);
    json_print(json, "}");
    if (finding->advice)
        report->to_change++;
}

static void conclude(struct doctor_report *report, bool json)
{
    if (json) {
        json_print(&report->json, report->to_change ? "], 'ok': false}\n" : "], 'ok': true}\n");
    } else if (report->to_change) {
        printf("\n%zu thing%s worth changing.\n", report->to_change,
               report->to_change == 1 ? " is" : "s are");
    } else {
        printf("\nNothing needs changing.\n");
    }
}

static bool run_doctor(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct doctor_report report = {.console = console, .json.stream = stdout};
    sl_model *model = arguments->model ? sl_model_peek(arguments->model, &console->observer, error) : NULL;
    bool ok = (model || !arguments->model) &&
              sl_doctor(model, &arguments->engine, arguments->quick ? QUICK_SECONDS : SECONDS,
                        arguments->json ? print_item : print_line, &report, error);
    if (ok)
        conclude(&report, arguments->json);
    sl_model_close(model);
    return ok;
}

static const struct flag flags[] = {
    {"--json", NULL, FLAG_SWITCH, ARGUMENT(json), .help = "Print JSON."},
    {"--quick", NULL, FLAG_SWITCH, ARGUMENT(quick), .help = "Measure only roughly, and save nothing."},
    {"--threads", "N", FLAG_INTEGER, ARGUMENT(engine.threads), .min = 1, .max = MAX_THREADS,
     .help = "Threads to measure with. Default: the cores that the CPU quota allows."},
    {0},
};

static const struct example examples[] = {
    {"sluice doctor", "Check the machine."},
    {"sluice doctor /mnt/usb/model.gguf", "Check the disk that a model is on."},
    {0},
};

const struct command doctor_command = {
    .name = "doctor",
    .operand = "[MODEL]",
    .summary = "Check this machine, and say what to change",
    .description =
        "Checks the CPU, the memory and its limits, the disk, direct I/O, io_uring and the GPU, in about "
        "3 seconds. The disk is the model's, or else the one that downloads go to.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Doctor", flags), &common_flags),
    .examples = examples,
    .run = run_doctor,
};
