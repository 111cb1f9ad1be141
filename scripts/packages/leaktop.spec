# Packs a tree that scripts/package has laid out already, so rpm is to add nothing and change nothing.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name: leaktop
Version: %{package_version}
Release: %{package_release}
Summary: Shows what memory of a running daemon grows, and whether that is a leak
License: MIT and others, which /usr/share/licenses/leaktop lists
ExclusiveArch: x86_64

# The libraries that it carries are its own, and not for other packages to use.
AutoReqProv: no
Requires: glibc >= 2.28, libstdc++, libgcc, zlib
Requires(pre,preun,posttrans): coreutils, findutils, grep
Recommends: elfutils-debuginfod-client

%description
leaktop attaches to a running daemon, and shows live what memory grows, who
holds it, which code made it, and whether that is a leak. It carries its own
Python. Installing it starts nothing.

%install
cp -al "%{tree}/." "%{buildroot}"

%pre
%include %{lifecycle}
[ "$1" = 1 ] || end_every_leaktop

%posttrans
%include %{lifecycle}
restart_units

%preun
%include %{lifecycle}
[ "$1" != 0 ] || before_removal

%postun
%include %{lifecycle}
[ "$1" != 0 ] || restart_units

%files
%defattr(-,root,root,-)
%dir /etc/leaktop
%config(noreplace) /etc/leaktop/*
/usr/bin/leaktop
/usr/lib/leaktop
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/leaktop
/usr/share/fish/vendor_completions.d/leaktop.fish
/usr/share/zsh/site-functions/_leaktop
%doc /usr/share/doc/leaktop
%doc /usr/share/man/man1/leaktop.1.gz
%license /usr/share/licenses/leaktop
