/* sluice doctor: checks the machine, and prints each finding as it comes. */
#include "base/json/write.h"
#include "cli/args/command.h"
#include "sluice_discovery.h"

enum { DOCTOR_VERSION = 1, TOPIC_WIDTH = 12 };

static const double SECONDS = 3, QUICK_SECONDS = 0.1;

struct doctor_report {
    struct console *console;
    struct json_writer *json; /* NULL for text */
    size_t findings, to_change;
};

static void print_finding(void *context, const sl_finding *finding)
{
    struct doctor_report *report = context;
    struct json_writer *json = report->json;
    console_clear_bar(report->console);
    if (json) {
        /* The object opens with the first finding, so that a failure prints none of it. */
        if (!report->findings)
            json_print(json, "{'version': %zu, 'sluice': %s, 'checks': [", (size_t)DOCTOR_VERSION,
                       sl_version());
        json_next(json);
        json_print(json, "{'name': %s", finding->topic);
        json_field_bool(json, "ok", !finding->advice);
        json_field_text(json, "summary", finding->summary);
        json_field_text(json, "advice", finding->advice);
        json_field_number(json, "figure", finding->figure);
        json_print(json, "}");
    } else {
        printf("%-7s%-*s", finding->advice ? "CHANGE" : "ok", TOPIC_WIDTH, finding->topic);
        console_print_padded(stdout, finding->summary, 0);
        if (finding->advice) {
            printf("\n%-7s%*s", "", TOPIC_WIDTH, "-> ");
            console_print_padded(stdout, finding->advice, 0);
        }
        putchar('\n');
    }
    report->findings++;
    if (finding->advice)
        report->to_change++;
}

static bool run_doctor(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct json_writer json = {.stream = stdout};
    struct doctor_report report = {.console = console, .json = arguments->json ? &json : NULL};
    sl_model *model = arguments->model ? sl_model_peek(arguments->model, &console->observer, error) : NULL;
    bool ok = (model || !arguments->model) &&
              sl_doctor(model, &arguments->engine, arguments->quick ? QUICK_SECONDS : SECONDS, print_finding,
                        &report, error);
    sl_model_close(model);
    if (!ok)
        return false;
    if (arguments->json)
        json_print(&json, report.to_change ? "], 'ok': false}\n" : "], 'ok': true}\n");
    else if (report.to_change)
        printf("\n%zu thing%s worth changing.\n", report.to_change, report.to_change == 1 ? " is" : "s are");
    else
        printf("\nNothing needs changing.\n");
    return true;
}

static const struct flag flags[] = {
    {"--json", NULL, FLAG_SWITCH, ARGUMENT(json), .help = "Print JSON."},
    {"--quick", NULL, FLAG_SWITCH, ARGUMENT(quick), .help = "Measure only roughly, and save nothing."},
    {"--threads", "N", FLAG_INTEGER, ARGUMENT(engine.threads), .min = 1, .max = MAX_THREADS,
     .help = "Threads to measure with. Default: the cores that the CPU quota allows."},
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
    .examples = {{"sluice doctor", "Check the machine."},
                 {"sluice doctor /mnt/usb/model.gguf", "Check the disk that a model is on."}},
    .run = run_doctor,
};
