#include "cli/commands/serve.h"
#include "cli/commands/web_token.h"

#include <curl/curl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ; /* NOLINT(readability-redundant-declaration): only glibc declares it */

struct address {
    char text[320];
};

/* NULL where there is no screen, since xdg-open would then start a text browser on this terminal. */
static const char *find_browser(void)
{
    const char *named = getenv("BROWSER");
    if (named && *named)
        return named;
#ifdef __APPLE__
    return "open";
#else
    return getenv("DISPLAY") || getenv("WAYLAND_DISPLAY") ? "xdg-open" : NULL;
#endif
}

/* The shell leaves the browser to itself, in a process group that Ctrl-C does not reach. */
static bool start_browser(const char *browser, const char *target)
{
    static const char script[] =
        "command -v \"$0\" >/dev/null || exit 1; \"$0\" \"$1\" </dev/null >/dev/null 2>&1 &";
    const char *words[] = {"sh", "-c", script, browser, target, NULL};
    sigset_t signals;
    sigfillset(&signals);
    posix_spawnattr_t attributes;
    if (posix_spawnattr_init(&attributes) != 0)
        return false;
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
    pid_t shell;
    int status = -1;
    if (posix_spawn(&shell, "/bin/sh", NULL, &attributes, (char *const *)words, environ) == 0)
        waitpid(shell, &status, 0);
    posix_spawnattr_destroy(&attributes);
    return status == 0;
}

/* Browsers refuse the addresses that mean "all of them". */
static struct address page_address(const char *url)
{
    struct address page;
    if (strstr(url, "//0.0.0.0:") || strstr(url, "//[::]:"))
        snprintf(page.text, sizeof page.text, "http://localhost%s/", strrchr(url, ':'));
    else
        snprintf(page.text, sizeof page.text, "%s/", url);
    return page;
}

/* `file` leads to the page with its token, or is NULL. */
static void show_page(const struct arguments *arguments, struct address page, const char *file)
{
    const char *browser = arguments->no_open ? NULL : find_browser();
    if (browser && start_browser(browser, file ? file : page.text))
        fprintf(stderr, "sluice: opening %s\n", page.text);
    else if (file)
        fprintf(stderr, "sluice: open %s in a browser, or %s to load by path and download too\n", page.text,
                file);
    else
        fprintf(stderr, "sluice: open %s in a browser\n", page.text);
}

struct own_page {
    const struct arguments *arguments;
    struct web_token token;
    struct token_file file;
};

static void show_own_page(void *context, const char *url)
{
    struct own_page *own = context;
    struct address page = page_address(url);
    if (!own->arguments->server.admin_token) {
        show_page(own->arguments, page, NULL);
        return;
    }
    char link[sizeof page + sizeof "#token=" + sizeof own->token];
    snprintf(link, sizeof link, "%s#token=%s", page.text, own->token.text);
    sl_error error;
    bool written = token_file_write(&own->file, url, link, &error);
    if (!written)
        fprintf(stderr, "sluice: the browser cannot be handed the page's token: %s\n", error.message);
    show_page(own->arguments, page, written ? own->file.path : NULL);
    /* A browser in a sandbox or on another machine cannot read the file. Only a terminal is no log. */
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "sluice: the address with its token is %s\n", link);
}

/* A server that has a key needs no token, since the page asks for the key. */
static bool serve_page(const struct arguments *given, struct console *console, sl_error *error)
{
    struct arguments arguments = *given;
    struct own_page own = {.arguments = &arguments};
    if (!arguments_api_key(given)) {
        if (!web_token_make(&own.token, error))
            return false;
        arguments.server.admin_token = own.token.text;
    }
    bool ok = serve_run(&arguments, console, &(struct serve_hook){show_own_page, &own}, error);
    token_file_remove(&own.file);
    return ok;
}

static struct address server_address(const sl_server_options *options)
{
    const char *host = options->host ? options->host : "127.0.0.1";
    struct address server;
    snprintf(server.text, sizeof server.text, strchr(host, ':') ? "http://[%s]:%u" : "http://%s:%u", host,
             options->port);
    return server;
}

/* Another program would hardly have a file of this name and type. */
static bool serves_page(const char *url)
{
    char file[sizeof(struct address) + 32], *type = NULL;
    snprintf(file, sizeof file, "%s/web/sluice.svg", url);
    CURL *curl = curl_easy_init();
    if (!curl)
        return false;
    curl_easy_setopt(curl, CURLOPT_URL, file);
    curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 3L);
    if (curl_easy_perform(curl) == CURLE_OK)
        curl_easy_getinfo(curl, CURLINFO_CONTENT_TYPE, &type);
    bool found = type && strcmp(type, "image/svg+xml") == 0;
    curl_easy_cleanup(curl);
    return found;
}

static bool web(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct address running = server_address(&arguments->server);
    if (!arguments->server.port || !serves_page(running.text))
        return serve_page(arguments, console, error);
    if (arguments->model)
        return FAIL(
            error, SL_ERROR_NETWORK,
            "a server already runs at %s; leave out the model to open its page, or choose another --port",
            running.text);
    fprintf(stderr, "sluice: a server already runs on that port, and keeps its own settings\n");
    struct token_file file;
    show_page(arguments, page_address(running.text), token_file_find(&file, running.text) ? file.path : NULL);
    return true;
}

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (arguments->drafter && !arguments->model)
        return FAIL_USAGE(error, "--drafter is given without a model; name one, or choose both on the page");
    return serve_check(arguments, error);
}

static const struct flag flags[] = {
    {"--no-open", NULL, FLAG_SWITCH, ARGUMENT(no_open),
     .help = "Print the page's address, and start no browser."},
    {0},
};

static const struct example examples[] = {
    {"sluice web", "Open the page, and pick a model there."},
    {"sluice web model.gguf --budget 8G", "Open it with a model loaded, in 8 GiB."},
    {0},
};

const struct command web_command = {
    .name = "web",
    .operand = "[MODEL]",
    .summary = "Chat, run batches and watch the engine in a browser",
    .description =
        "Starts the server, unless one runs on that port, and opens its page with the program in BROWSER "
        "or else the desktop's. With no model, pick one on the page.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Browser", flags), SERVE_FLAGS),
    .check = check,
    .examples = examples,
    .run = web,
};
