/* Preloaded, it makes every path with "strict-mount" in it act like a mounted volume:
   no renames, no links and no appending. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>

#define REFUSE_IF(condition, path) \
  if ((condition) && strstr(path, "strict-mount")) return errno = ENOTSUP, -1
#define REAL(name) ((int (*)())dlsym(RTLD_NEXT, #name))

int rename(const char *from, const char *to) { REFUSE_IF(1, to); return REAL(rename)(from, to); }
int link(const char *from, const char *to) { REFUSE_IF(1, to); return REAL(link)(from, to); }
int symlink(const char *from, const char *to) { REFUSE_IF(1, to); return REAL(symlink)(from, to); }

int linkat(int from_dir, const char *from, int to_dir, const char *to, int flags) {
  REFUSE_IF(1, to);
  return REAL(linkat)(from_dir, from, to_dir, to, flags);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  REFUSE_IF(flags & O_APPEND, path);
  return REAL(open64)(path, flags, mode);
}
