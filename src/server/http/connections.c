#include "server/http/connections.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/os/os.h"
#include "base/os/thread.h"

#include <errno.h>
#include <math.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Listening */

/* Linux doubles the last two. */
enum { UNSENT_BYTES = 4 * KIB, IN_FLIGHT_BYTES = 64 * KIB, UNREAD_BYTES = 16 * KIB };

static bool set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

/* The kernel would grow a stalled client's buffers to megabytes, which count against a cgroup's limit. A
 * small SO_SNDBUF alone would have long replies wait for delayed ACKs. Connections inherit these. */
static void limit_buffers(int fd)
{
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES);
    set_option(fd, SOL_SOCKET, SO_SNDBUF, IN_FLIGHT_BYTES);
    set_option(fd, SOL_SOCKET, SO_RCVBUF, UNREAD_BYTES);
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT ==
           IN_LOOPBACKNET;
}

static void write_url(int fd, char *url, size_t size)
{
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    char host[INET6_ADDRSTRLEN] = "", port[8] = "";
    getsockname(fd, (struct sockaddr *)&address, &length);
    getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(url, size, address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

static int listen_on(const struct addrinfo *address, const sl_server_options *options, sl_error *error)
{
    if (!is_loopback(address->ai_addr) && !options->api_key && !options->allow_no_key) {
        error_set(error, SL_ERROR_ARGUMENT,
                  "on %s, anyone on the network could use the server; set --api-key, or --allow-no-key",
                  options->host);
        return -1;
    }
    int fd = os_socket(address->ai_family);
    if (fd >= 0)
        limit_buffers(fd);
    if (fd >= 0 && set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    error_set(error, SL_ERROR_NETWORK, "cannot listen on port %u of %s: %s; choose another --port or --host",
              options->port, options->host, strerror(errno));
    if (fd >= 0)
        close(fd);
    return -1;
}

int listener_open(const sl_server_options *options, char *url, size_t url_size, sl_error *error)
{
    char port[16];
    struct addrinfo *found;
    snprintf(port, sizeof port, "%u", options->port);
    int status = getaddrinfo(options->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status != 0) {
        error_set(error, SL_ERROR_NETWORK, "cannot listen on %s: %s; give --host an address of this machine",
                  options->host, gai_strerror(status));
        return -1;
    }
    /* Of a name's addresses, clients are surest to try the IPv4 one. */
    const struct addrinfo *address = found;
    while (address->ai_family != AF_INET && address->ai_next)
        address = address->ai_next;
    int fd = listen_on(address, options, error);
    freeaddrinfo(found);
    if (fd >= 0)
        write_url(fd, url, url_size);
    return fd;
}

/* Connections */

static const double CHECK_SECONDS = 1;

/* The connection's thread wakes, finds the socket shut and ends. */
static void hang_up(struct connection *connection)
{
    shutdown(connection->socket, SHUT_RDWR);
    connection->hung_up = true;
}

static void *watch(void *context)
{
    struct connections *connections = context;
    pthread_mutex_lock(&connections->lock);
    while (connections->running) {
        double now = os_seconds();
        for (struct connection *connection = connections->first; connection; connection = connection->next)
            if (now > connection->due)
                hang_up(connection);
        thread_timed_wait(&connections->stopped, &connections->lock, CHECK_SECONDS);
    }
    pthread_mutex_unlock(&connections->lock);
    return NULL;
}

bool connections_start(struct connections *connections, unsigned limit, sl_error *error)
{
    *connections = (struct connections){.lock = PTHREAD_MUTEX_INITIALIZER,
                                        .stopped = PTHREAD_COND_INITIALIZER,
                                        .running = true,
                                        .limit = limit};
    if (thread_start(&connections->thread, watch, connections, error))
        return true;
    connections->running = false;
    return false;
}

void connections_stop(struct connections *connections)
{
    if (!connections->running)
        return;
    pthread_mutex_lock(&connections->lock);
    connections->running = false;
    pthread_cond_signal(&connections->stopped);
    pthread_mutex_unlock(&connections->lock);
    pthread_join(connections->thread, NULL);
    pthread_cond_destroy(&connections->stopped);
    pthread_mutex_destroy(&connections->lock);
}

/* At the limit, hangs up on the idlest connection. Call it with the lock. */
static bool make_room(struct connections *connections)
{
    unsigned count = 0;
    struct connection *idlest = NULL;
    double earliest = INFINITY;
    for (struct connection *connection = connections->first; connection; connection = connection->next) {
        if (connection->hung_up)
            continue;
        count++;
        double since = connection->idle_since;
        if (since < earliest) {
            earliest = since;
            idlest = connection;
        }
    }
    if (count < connections->limit)
        return true;
    if (idlest)
        hang_up(idlest);
    return idlest != NULL;
}

struct connection *connections_add(struct connections *connections, int socket, double due)
{
    pthread_mutex_lock(&connections->lock);
    struct connection *connection = make_room(connections) ? malloc(sizeof *connection) : NULL;
    if (connection) {
        *connection = (struct connection){
            .due = due, .idle_since = os_seconds(), .socket = socket, .next = connections->first};
        connections->first = connection;
    } else {
        shutdown(socket, SHUT_RDWR);
    }
    pthread_mutex_unlock(&connections->lock);
    return connection;
}

void connections_remove(struct connections *connections, struct connection *connection)
{
    if (!connection)
        return;
    pthread_mutex_lock(&connections->lock);
    struct connection **link = &connections->first;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    pthread_mutex_unlock(&connections->lock);
    free(connection);
}
