#include "server/http/listener.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/os/os.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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
