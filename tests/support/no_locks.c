// Preloaded into a command, this makes every file system one without locks.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

int fcntl(int descriptor, int command, ...) {
  if (command == F_OFD_SETLK) {
    errno = ENOLCK;
    return -1;
  }
  va_list more;
  va_start(more, command);
  void* argument = va_arg(more, void*);
  va_end(more);
  return (int)syscall(SYS_fcntl, descriptor, command, argument);
}
