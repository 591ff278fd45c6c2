@echo off
rem Double-click to install and start Shard Studio. Arguments go to launch.py.
setlocal
set "PATH=%PATH%;%USERPROFILE%\.local\bin"
call uv --version >nul 2>&1 && goto run
echo Shard Studio is installed by uv, which is missing. Close this window, or go on to get it from astral.sh.
pause
powershell -NoProfile -ExecutionPolicy Bypass -Command "irm https://astral.sh/uv/install.ps1 | iex"

:run
if "%~1"=="" goto serve
uv run "%~dp0launch.py" %*
exit /b %errorlevel%

:serve
cd /d "%~dp0"
call uv run launch.py --open-browser
rem A double-clicked window would close before the error is read.
if errorlevel 1 pause
