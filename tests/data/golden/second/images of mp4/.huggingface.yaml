# Written by raydecode, version 1.
{
 "configs": [
  {
   "config_name": "default",
   "data_files": [
    "metadata.parquet",
    "images/**"
   ],
   "description": "Extraction 110cca98b694"
  }
 ]
}