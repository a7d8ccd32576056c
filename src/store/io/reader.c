#include "store/io/reader.h"

#include "base/error.h"
#include "base/file.h"
#include "base/os/disk.h"
#include "base/os/thread.h"
#include "store/io/queue.h"

#include <errno.h>
#include <sched.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A wait spins for this long before it sleeps. Most waits are shorter, and waking a core adds much to them.
 */
static const double SPIN_SECONDS = 1e-3;

/* No spinning for reads this long: waking is cheap beside them, and a virtual disk may need the core. */
enum { LONG_READ_BYTES = 3 * MIB };

enum { READ_LIMIT = 256, STALL_LIMIT = 64 };
enum { METHOD_THREADS = 1, METHOD_BUFFERED = 2 };
static const char *const methods[] = {"uring", "threads", "uring-buffered", "threads-buffered"};

/* Only Linux starts with io_uring, so that other systems get no notice about its absence. */
#ifdef __linux__
enum { USUAL_METHOD = 0 };
#else
enum { USUAL_METHOD = METHOD_THREADS };
#endif

struct reader_file {
    int direct_fd; /* -1 for a file that is read through the catalog's descriptor */
    struct file_watch watch;
    uint64_t checked_at; /* the number of the last poll that checked it */
    enum file_change change;
};

struct disk_reader {
    struct source source;
    const struct catalog_file *files;
    size_t file_count;
    struct reader_file *opened;
    struct reader_options options;
    bool drop_pages;
    uint64_t polls;
    struct io_queue *queue;
    struct spin spin;
    bool reads_are_long; /* judged by the latest read */

    double last_due;
    struct read_list unused, early; /* early reads have ended, sooner than the rate allows */
    struct io_read reads[READ_LIMIT];
};

uint32_t read_length(const struct io_read *read)
{
    uint64_t limit = read->drop_pages ? BUFFERED_READ_BYTES : GIB;
    return (uint32_t)MIN(read->span - read->done, limit);
}

/* Counts a result that made no progress. Returns true, with the read failed, after too many in a row. */
static bool stall(struct io_read *read, int failure)
{
    if (++read->stalls == STALL_LIMIT)
        read->failure = failure;
    return read->failure;
}

bool read_advance(struct io_read *read, int64_t result)
{
    if (result == -EINTR || result == -EAGAIN)
        return false;
    /* io_uring fails a thread's reads this way when it exits. Another thread may still use the engine. */
    if (result == -ECANCELED || result == -EFAULT)
        return stall(read, (int)-result);
    if (result <= 0) {
        read->failure = result ? (int)-result : FAILURE_END_OF_FILE;
        return true;
    }
    if (read->drop_pages)
        disk_drop_pages(read->fd, read->offset + read->done, read_length(read));
    if (read->done + (uint64_t)result >= read->needed)
        return true;

    /* A direct read can resume only at a block boundary. A result of less than a block is retried. */
    uint64_t blocks = round_down((uint64_t)result, ALIGNMENT);
    if (!blocks)
        return stall(read, EIO);
    read->done += blocks;
    read->stalls = 0;
    return false;
}

/* Returns a failure if the read's file has changed, since a file that is overwritten in place still reads
 * without error. Each poll checks a file once. A change is permanent: nothing could show that the old bytes
 * are back. */
static int find_change(struct disk_reader *reader, const struct io_read *read)
{
    static const int failures[] = {[FILE_SHORTER] = FAILURE_END_OF_FILE, [FILE_CHANGED] = FAILURE_CHANGED};
    const struct catalog_file *named = &reader->files[read->file];
    struct reader_file *file = &reader->opened[read->file];
    if (!reader->options.own_files && !file->change && file->checked_at != reader->polls)
        file->change = file_watch_check(&file->watch, named->fd, named->path);
    file->checked_at = reader->polls;
    return failures[file->change];
}

static void finish(struct disk_reader *reader, struct io_read *read)
{
    int change = find_change(reader, read);
    if (change)
        read->failure = change;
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
    struct disk_reader *reader = (struct disk_reader *)source;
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
    struct disk_reader *reader = (struct disk_reader *)source;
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
    struct disk_reader *reader = (struct disk_reader *)source;
    if (reader->options.generate && range.offset >= reader->files[range.file].size) {
        reader->options.generate(reader->options.context, range, to, completion);
        return;
    }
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
    if (reader->options.rate) {
        double now = os_seconds();
        read->due = MAX(now, reader->last_due) + (double)read->span / (double)reader->options.rate;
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
    const char *path = ((struct disk_reader *)source)->files[failed->failed_file].path;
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
    struct disk_reader *reader = (struct disk_reader *)source;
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
static bool open_files(struct disk_reader *reader, size_t count, bool direct, const sl_observer *observer)
{
    bool all_direct = direct, remote = false;
    for (; reader->file_count < count; reader->file_count++) {
        const struct catalog_file *file = &reader->files[reader->file_count];
        struct direct_file opened =
            direct ? file_open_direct(file->path, file->fd) : (struct direct_file){.fd = -1};
        reader->opened[reader->file_count] =
            (struct reader_file){opened.fd, .watch = file_watch(file->fd, file->path)};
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
static bool open_uring(struct disk_reader *reader, sl_error *error)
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

static bool choose_method(struct disk_reader *reader, size_t count, sl_error *error)
{
    const struct reader_options options = reader->options;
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
    struct disk_reader *reader = allocate(1, sizeof *reader, error);
    if (!reader)
        return NULL;
    reader->source = (struct source){.start = start_read,
                                     .poll = poll_reads,
                                     .wait = wait_for_read,
                                     .explain = explain,
                                     .close = close_reader};
    reader->files = files;
    reader->options = options;
    for (size_t i = 0; i < READ_LIMIT; i++)
        read_list_push(&reader->unused, &reader->reads[i]);
    reader->opened = allocate(count, sizeof *reader->opened, error);
    if (reader->opened && choose_method(reader, count, error))
        return &reader->source;
    close_reader(&reader->source);
    return NULL;
}
