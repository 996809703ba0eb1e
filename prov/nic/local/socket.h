/*
 * The kernel's part of a link: unix sockets in the abstract namespace, and sealed memfds. Neither has a name in any
 * file system, so both end with their last process. No call blocks. Those that return int give a negative errno on
 * failure.
 */
#ifndef PROV_NIC_LOCAL_SOCKET_H
#define PROV_NIC_LOCAL_SOCKET_H

#include <sys/types.h>

#include "nic/local/local.h"

/* These return a descriptor. The latter two give -EACCES if the other end is another user's. */
int srd_socket_listen(const struct srd_local_address *address, uint32_t mtu);
int srd_socket_connect(const struct srd_local_address *address, uint32_t mtu);
int srd_socket_accept(int listener, pid_t *pid);
void srd_socket_close(int fd);
/* Whether the process has so few descriptors left that they are for the application. fd is a new one. */
bool srd_socket_fds_are_scarce(int fd);
bool srd_socket_has_hung_up(int fd);

/* Sends a message with the descriptor of shared memory. */
int srd_socket_send_memory(int fd, const void *message, size_t size, int memory_fd);
/*
 * Receives such a message, and maps the memory. -EAGAIN if none has come, and -EPIPE if no valid one will. After
 * -EMFILE and -ENOMEM the message is still there.
 */
int srd_socket_receive_memory(int fd, void *message, size_t size, size_t memory_size, void **memory);
void srd_socket_send_byte(int fd);
void srd_socket_discard_input(int fd);

/* Creates zeroed shared memory and maps it. Returns its descriptor. */
int srd_shared_memory_create(size_t size, void **memory);

#endif
