#include "store/io/reader.h"

#include "base/file.h"
#include "base/observer.h"
#include "base/os/direct.h"
#include "base/os/spin.h"
#include "store/io/queue.h"

#include <sched.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Most waits are shorter than this, and waking a core that has gone to sleep adds a good part to them. */
static const double SPIN_SECONDS = 1e-3;

/* Beside a read this long, waking costs nothing, and a virtual disk may need the core to do it. */
enum { LONG_READ_BYTES = 3 * MIB };

enum { READ_LIMIT = 256 };
enum { METHOD_THREADS = 1, METHOD_BUFFERED = 2 };
static const char *const methods[] = {"uring", "threads", "uring-buffered", "threads-buffered"};

/* Only where io_uring might have worked is its absence worth a notice. */
#ifdef __linux__
enum { USUAL_METHOD = 0 };
#else
enum { USUAL_METHOD = METHOD_THREADS };
#endif

struct open_file {
    int direct_fd; /* -1 for a file that is read through the catalog's descriptor */
    struct file_watch watch;
    uint64_t checked_at; /* the last poll that looked */
    enum file_change change;
};

struct reader {
    struct source source;
    const struct catalog_file *files;
    size_t file_count;
    struct open_file *opened;
    bool own_files, drop_pages;
    uint64_t polls;
    struct io_queue *queue;
    struct spin spin;
    bool reads_are_long; /* going by the last */

    double seconds_a_byte, last_due;
    struct read_list unused, early; /* early reads have ended, sooner than the rate allows */
    struct io_read reads[READ_LIMIT];
};

/* A file that is written over in place reads as well as ever. One look serves all the reads that have ended.
 * A change is for good, since nothing shows that the old bytes have come back. */
static int find_change(struct reader *reader, const struct io_read *read)
{
    static const int failures[] = {[FILE_SHORTER] = FAILURE_END_OF_FILE, [FILE_CHANGED] = FAILURE_CHANGED};
    const struct catalog_file *named = &reader->files[read->file];
    struct open_file *file = &reader->opened[read->file];
    if (!reader->own_files && !file->change && file->checked_at != reader->polls)
        file->change = file_watch_check(&file->watch, named->fd, named->path);
    file->checked_at = reader->polls;
    return failures[file->change];
}

static void finish(struct reader *reader, struct io_read *read)
{
    int change = find_change(reader, read);
    read->failure = change ? change : read->failure;
    read->completion->pending--;
    if (read->failure) {
        read->completion->failure = read->failure;
        read->completion->failed_file = read->file;
    }
    reader->source.in_flight--;
    read_list_push(&reader->unused, read);
}

static void poll_reads(struct source *source)
{
    struct reader *reader = (struct reader *)source;
    if (!source->in_flight)
        return;
    reader->polls++;
    struct read_list ended = reader->early;
    reader->early = (struct read_list){0};
    for (struct io_read *read; (read = reader->queue->pop(reader->queue, false));)
        read_list_push(&ended, read);
    for (struct io_read *read; (read = read_list_pop(&ended));)
        if (read->due && read->due > os_seconds())
            read_list_push(&reader->early, read);
        else
            finish(reader, read);
}

static void wait_for_read(struct source *source)
{
    struct reader *reader = (struct reader *)source;
    spin_begin(&reader->spin);
    bool spinning = !reader->reads_are_long;
    for (uint32_t before = source->in_flight; source->in_flight == before; poll_reads(source)) {
        spinning = spinning && spin_may_continue(&reader->spin, SPIN_SECONDS);
        if (spinning)
            sched_yield();
        else if (reader->early.first)
            usleep(50);
        else
            read_list_push(&reader->early, reader->queue->pop(reader->queue, true));
    }
    source->seconds_waited += os_seconds() - reader->spin.start;
}

static void start_read(struct source *source, struct file_range range, buffer *to,
                       struct io_completion *completion)
{
    struct reader *reader = (struct reader *)source;
    if (!reader->unused.first)
        wait_for_read(source);
    int direct_fd = reader->opened[range.file].direct_fd;
    struct io_read *read = read_list_pop(&reader->unused);
    *read = (struct io_read){
        .fd = direct_fd >= 0 ? direct_fd : reader->files[range.file].fd,
        .drop_pages = reader->drop_pages,
        .to = cpu_memory(to),
        .offset = range.offset - range_lead(range),
        .span = range_span(range),
        .needed = range_lead(range) + range.bytes,
        .completion = completion,
        .file = range.file,
    };
    if (reader->seconds_a_byte) {
        double now = os_seconds();
        read->due = MAX(now, reader->last_due) + (double)read->span * reader->seconds_a_byte;
        reader->last_due = read->due;
    }
    reader->reads_are_long = read->span >= LONG_READ_BYTES;
    completion->pending++;
    source->in_flight++;
    source->bytes_requested += read->span;
    reader->queue->push(reader->queue, read);
}

static void explain(struct source *source, const struct io_completion *failed, sl_error *error)
{
    const char *path = ((struct reader *)source)->files[failed->failed_file].path;
    if (failed->failure == FAILURE_END_OF_FILE)
        error_set(error, SL_ERROR_IO,
                  "%s became shorter while it was in use; restore the file and load the model again", path);
    else if (failed->failure == FAILURE_CHANGED)
        error_set(error, SL_ERROR_IO, "%s changed while it was in use; load the model again", path);
    else
        error_set(error, SL_ERROR_IO, "cannot read %s: %s; check the disk and run again", path,
                  strerror(failed->failure));
}

static void close_reader(struct source *source)
{
    struct reader *reader = (struct reader *)source;
    while (source->in_flight)
        wait_for_read(source);
    if (reader->queue)
        reader->queue->close(reader->queue);
    for (size_t i = 0; i < reader->file_count; i++)
        if (reader->opened[i].direct_fd >= 0)
            close(reader->opened[i].direct_fd);
    free(reader->opened);
    free(reader);
}

/* Returns whether all the files can be read directly. */
static bool open_files(struct reader *reader, size_t count, bool direct, const sl_observer *observer)
{
    bool all_direct = direct, remote = false;
    for (; reader->file_count < count; reader->file_count++) {
        const struct catalog_file *file = &reader->files[reader->file_count];
        struct direct_file opened =
            direct ? direct_open(file->path, file->fd) : (struct direct_file){.fd = -1};
        reader->opened[reader->file_count] =
            (struct open_file){opened.fd, .watch = file_watch(file->fd, file->path)};
        reader->drop_pages |= opened.fd < 0 || opened.may_cache;
        all_direct &= opened.fd >= 0;
        remote |= opened.is_remote;
    }
    if (remote)
        observer_notice(observer, "the model is on a shared drive, such as /mnt/c under WSL, which streams "
                                  "slowly; move it to the Linux file system");
    return all_direct;
}

/* An old kernel or a sandbox may let a ring be made and still refuse its reads. */
static bool open_uring(struct reader *reader, sl_error *error)
{
    reader->queue = uring_queue_open(reader->drop_pages, error);
    if (!reader->queue)
        return false;
    alignas(ALIGNMENT) uint8_t block[ALIGNMENT];
    struct io_completion probe = {0};
    if (reader->file_count)
        start_read(&reader->source, (struct file_range){.bytes = 1}, cpu_buffer(block), &probe);
    source_finish(&reader->source, &probe);
    if (!probe.failure)
        return true;
    reader->queue->close(reader->queue);
    reader->queue = NULL;
    return FAIL(error, SL_ERROR_IO, "io_uring does not read here: %s", strerror(probe.failure));
}

static bool choose_method(struct reader *reader, size_t count, struct reader_options options, sl_error *error)
{
    unsigned method = options.method ? 0 : USUAL_METHOD;
    while (options.method && strcmp(options.method, methods[method]) != 0)
        if (++method == COUNT_OF(methods))
            return FAIL(error, SL_ERROR_ARGUMENT, "there is no I/O method '%s'; choose from %s, %s, %s, %s",
                        options.method, methods[0], methods[1], methods[2], methods[3]);

    bool direct = !(method & METHOD_BUFFERED);
    if (open_files(reader, count, direct, options.observer) != direct) {
        observer_notice(options.observer,
                        "this file system has no direct I/O; reading through the page cache");
        method |= METHOD_BUFFERED;
    }
    sl_error refusal;
    if (!(method & METHOD_THREADS) && !open_uring(reader, &refusal)) {
        observer_notice(options.observer, "%s; reading with threads", refusal.message);
        method |= METHOD_THREADS;
    }
    if (method & METHOD_THREADS)
        reader->queue = thread_queue_open(error);
    reader->source.name = methods[method];
    return reader->queue != NULL;
}

struct source *reader_open(const struct catalog_file *files, size_t count, struct reader_options options,
                           sl_error *error)
{
    struct reader *reader = allocate(1, sizeof *reader, error);
    if (!reader)
        return NULL;
    reader->source = (struct source){.start = start_read,
                                     .poll = poll_reads,
                                     .wait = wait_for_read,
                                     .explain = explain,
                                     .close = close_reader};
    reader->files = files;
    reader->own_files = options.own_files;
    reader->seconds_a_byte = options.rate ? 1 / (double)options.rate : 0;
    for (size_t i = 0; i < READ_LIMIT; i++)
        read_list_push(&reader->unused, &reader->reads[i]);
    reader->opened = allocate(count, sizeof *reader->opened, error);
    if (reader->opened && choose_method(reader, count, options, error))
        return &reader->source;
    close_reader(&reader->source);
    return NULL;
}
