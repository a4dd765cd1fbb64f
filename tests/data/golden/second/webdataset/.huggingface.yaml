# Written by raydecode, version 1.
{
 "configs": [
  {
   "config_name": "default",
   "data_files": "part-*",
   "description": "Extraction dc8d49455623"
  }
 ]
}